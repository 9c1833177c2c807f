#!/bin/sh
# Runs an example, which checks its own result. Status 77 tells CTest that it was skipped.
case $1 in
  */managed) [ "${FERRY_TEST_MANAGED:-}" = 1 ] || exit 77 ;;
esac
output=$(FERRY_BACKEND=cuda "$1" 2>&1)
status=$?
echo "$output"
case $output in
  *"no usable GPU"*) exit 77 ;;
esac
exit $status
