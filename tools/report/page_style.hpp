#pragma once

#include <string_view>

namespace ferry::tools {

inline constexpr std::string_view page_style = R"css(
:root { color-scheme: light dark; --paper: #fff; --ink: #1b2128; --faint: #56616d; --line: #d8dee4;
  --card: #f4f6f8; --s0: #c2410c; --s1: #1d63c4; --s2: #66717d;
  --healthy: #19733a; --warning: #8f5b00; --serious: #bf2020; }
@media (prefers-color-scheme: dark) {
  :root { --paper: #11161c; --ink: #e4e9ee; --faint: #a2adb9; --line: #333c46; --card: #1a212a;
    --s0: #ff9552; --s1: #6cb0ff; --s2: #98a4b1;
    --healthy: #57cf7f; --warning: #f0b747; --serious: #ff8080; }
}
body { background: var(--paper); color: var(--ink); font: 16px/1.5 system-ui, sans-serif;
  max-width: 60rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.6rem; color: var(--tone); }
h2 { margin: 2.5rem 0 0; padding-top: 1rem; border-top: 1px solid var(--line); }
h3 { margin: 1.8rem 0 .4rem; }
header { background: var(--card); border-left: 6px solid var(--tone); border-radius: 6px;
  padding: 1rem; }
header ul { margin: .5rem 0 0; padding-left: 1.2rem; }
.unchecked { --tone: var(--faint); } .healthy { --tone: var(--healthy); }
.warning { --tone: var(--warning); } .serious { --tone: var(--serious); }
.faint, figcaption, small { color: var(--faint); }
.cpu { color: var(--warning); font-weight: 600; }
.s0 { --tone: var(--s0); } .s1 { --tone: var(--s1); } .s2 { --tone: var(--s2); }
figure { margin: 0; }
.level { display: grid; grid-template-columns: 9.5rem 1fr 6rem 4.5rem; gap: 0 .6rem;
  align-items: center; margin: .3rem 0; }
.level i { display: block; height: 1.1rem; border-radius: 3px; background: var(--tone); }
.level b, .level small { text-align: right; white-space: nowrap; }
@media (max-width: 36rem) {
  .level { grid-template-columns: 1fr 6rem 4rem; margin: .5rem 0; }
  .level :nth-child(2) { grid-area: 2 / 1 / 3 / 4; }
  .level i { height: .6rem; }
}
.charts { display: grid; gap: 1.5rem;
  grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); }
svg { display: block; width: 100%; }
svg text { fill: var(--faint); font-size: 13px; }
.grid { stroke: var(--line); }
polyline { fill: none; stroke: var(--tone); stroke-width: 2; }
.s2 polyline { stroke-dasharray: 5 4; }
circle { fill: var(--tone); }
.key { color: var(--tone); font-size: .85rem; white-space: nowrap; margin-right: .6rem; }
.key::before { content: "\25CF\A0"; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: .9rem; width: 100%; overflow-wrap: normal; }
th, td { padding: .3rem .6rem; border-bottom: 1px solid var(--line); text-align: left; }
.figure { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
summary { cursor: pointer; padding: .4rem 0; font-weight: 600; }
)css";

}  // namespace ferry::tools
