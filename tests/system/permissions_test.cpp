#include "support/process.hpp"
#include "support/support.hpp"
#include "system/atomic_file.hpp"

#include <grp.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>

namespace ferry::test {
namespace {

/// Replaces files of other users, who need not exist.
class Permissions : public testing::Test {
 protected:
  static constexpr unsigned owner = 4001;
  static constexpr unsigned team = 4002;
  static constexpr unsigned colleague = 4003;
  using owner_group_mode = std::array<unsigned, 3>;

  void SetUp() override {
    write_file(path, "old");
    if (chown(path.c_str(), owner, team) != 0) {
      GTEST_SKIP() << "needs root";
    }
    chmod(folder.path().c_str(), 0777);
  }

  void replace() const {
    detail::atomic_file file(path);
    file.append(std::as_bytes(std::span("new", 3)));
    file.commit();
  }

  /// A child does it, since a process that gives up root cannot take it back.
  void replace_as_colleague_in(gid_t group) const {
    const pid_t child = fork();
    if (child == 0) {
      if (setgroups(1, &group) == 0 && setgid(colleague) == 0 && setuid(colleague) == 0) {
        EXPECT_NO_THROW(replace());
      }
      _exit(0);
    }
    waitpid(child, nullptr, 0);
  }

  owner_group_mode of_new_file() const {
    EXPECT_EQ(read_file(path), "new");
    struct stat facts{};
    stat(path.c_str(), &facts);
    return {facts.st_uid, facts.st_gid, facts.st_mode & ALLPERMS};
  }

  scratch_folder folder;
  std::string path = folder / "weights";
};

TEST_F(Permissions, RootKeepsTheOwnerGroupAndMode) {
  chmod(path.c_str(), 0640);
  replace();
  EXPECT_EQ(of_new_file(), (owner_group_mode{owner, team, 0640}));
}

TEST_F(Permissions, AMemberOfTheGroupKeepsTheGroupAndMode) {
  chmod(path.c_str(), 0660);
  replace_as_colleague_in(team);
  EXPECT_EQ(of_new_file(), (owner_group_mode{colleague, team, 0660}));
}

TEST_F(Permissions, AnotherGroupGetsNoMoreThanEveryoneHad) {
  chmod(path.c_str(), 0662);
  replace_as_colleague_in(colleague);
  EXPECT_EQ(of_new_file(), (owner_group_mode{colleague, colleague, 0622}));
}

TEST_F(Permissions, AnAccessControlListStays) {
  // Linux's form of u::rw, u:colleague:rw, g::-, m::rw, o::-. After the version, each entry is a
  // kind with its rights in the upper half, and then an id.
  using list = std::array<std::uint32_t, 11>;
  constexpr std::uint32_t no_id = ~0U;
  const list before{2, 0x60001, no_id, 0x60002, colleague, 0x4, no_id, 0x60010, no_id, 0x20, no_id};
  const char* attribute = "system.posix_acl_access";
  if (setxattr(path.c_str(), attribute, before.data(), sizeof before, 0) != 0) {
    GTEST_SKIP() << "the file system has no access control lists";
  }
  replace();
  list after{};
  getxattr(path.c_str(), attribute, after.data(), sizeof after);
  EXPECT_EQ(after, before);
}

}  // namespace
}  // namespace ferry::test
