"""Prints a public header as the reference shows it. Doxygen runs this on each header.

It puts the header's declarations in a Doxygen group with the header's name, so that a page can
list them, and leaves out what callers never write.
"""

import re
import sys
from pathlib import Path

_LEFT_OUT = (
    r"^namespace detail \{$.*?^\}  // namespace detail$",
    # A forward declaration would put the class in this header's group too.
    r"^class \w+;$",
    # Breathe drops the namespace of a group's functions, so each page declares it instead.
    r"^namespace ferry \{$|^\}  // namespace ferry$",
    r"^inline namespace customisation \{$|^\}  // namespace customisation$",
    # This hidden parameter tells ferry which default stream the caller's file is compiled for.
    r"template <detail::stream_zero Zero = detail::callers_stream_zero>",
    r",\s+detail::stream_zero [Zz]ero = detail::callers_stream_zero",
    # Doxygen cannot parse a conditional `explicit`, so the comments state the condition.
    r"explicit\(!std::same_as[^)]*\)",
)


def _with_inherited_members(text: str, header: Path) -> str:
    """Shows the public members of `detail::array_base` as those of its derived classes."""
    base = (header.parent / "detail/buffer.hpp").read_text().partition("class array_base {")[2]
    members = base[base.index(" public:") : base.index(" protected:")]
    # They go on one line, so that Doxygen's messages still give the right line numbers.
    members = re.sub(r"///(.*)", r"/**\1 */", members).replace("\n", " ")
    derived = r" : public detail::array_base<[^>]*> (\{.*?) private:"
    return re.sub(derived, lambda found: f" {found[1]}{members} private:", text, flags=re.S)


def filtered(header: Path) -> str:
    """The text that Doxygen parses in place of `header`."""
    text = _with_inherited_members(header.read_text(), header)
    for pattern in _LEFT_OUT:
        text = re.sub(pattern, lambda cut: "\n" * cut[0].count("\n"), text, flags=re.M | re.S)
    # Doxygen reports an undocumented name only in a file that has `@file`.
    return f"/** @file */ /** @defgroup {header.stem} {header.name} */ /** @{{ */ {text} /** @}} */"


if __name__ == "__main__":
    print(filtered(Path(sys.argv[1])))
