#include "report/charts.hpp"

#include "report/html.hpp"
#include "results/figures.hpp"
#include "system/byte_size.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

namespace ferry::tools {
namespace {

using detail::format_byte_size;

/// An empty field matches any row.
struct selector {
  std::string_view suite, name, variant, direction = {};

  [[nodiscard]] std::vector<const row*> all(std::span<const row> rows,
                                            std::string_view unit) const {
    const auto fits = [](std::string_view wanted, const std::string& found) {
      return wanted.empty() || wanted == found;
    };
    std::vector<const row*> chosen;
    for (const row& each : rows) {
      if (each.sound() && each.figure() > 0 && each.unit == unit && fits(suite, each.suite) &&
          fits(name, each.name) && fits(variant, each.variant) && fits(direction, each.direction)) {
        chosen.push_back(&each);
      }
    }
    return chosen;
  }
};

struct series {
  std::string_view name;
  std::vector<const row*> points;
};

/// Bytes on a logarithmic axis, against a figure on a linear one from zero.
class line_chart {
 public:
  explicit line_chart(std::vector<series> lines) : lines_(std::move(lines)) {
    double largest = 0;
    for (series& line : lines_) {
      std::erase_if(line.points, [](const row* point) { return point->bytes == 0; });
      for (const row* point : line.points) {
        first_power_ = std::min(first_power_, std::log2(point->bytes));
        last_power_ = std::max(last_power_, std::log2(point->bytes));
        largest = std::max(largest, point->figure());
      }
    }
    const double decade = std::pow(10, std::floor(std::log10(largest)));
    tick_ = decade * (largest / decade > 6 ? 2 : (largest / decade > 2.5 ? 1 : 0.5));
    ticks_ = std::isnormal(tick_) ? static_cast<int>(std::ceil(largest / tick_)) : 0;
  }

  [[nodiscard]] std::string html(std::string_view title) const {
    if (last_power_ <= first_power_ || ticks_ == 0) {
      return "";
    }
    std::string legend;
    std::string drawing = axes();
    for (std::size_t index = 0; index < lines_.size(); ++index) {
      drawing += fmt::format(R"(<g class="s{}">{}</g>)", index, curve(lines_[index]));
      if (lines_.size() > 1) {
        legend += fmt::format(R"(<span class="key s{}">{}</span> )", index, lines_[index].name);
      }
    }
    return fmt::format(
        R"(<figure><figcaption>{0}</figcaption><svg viewBox="0 0 {1} {2}" role="img" )"
        R"(aria-label="{0}">{3}</svg>{4}</figure>)",
        title, width, height, drawing, legend);
  }

 private:
  static constexpr double width = 420, height = 260;
  static constexpr double left = 44, right = 392, top = 12, bottom = 232;

  [[nodiscard]] double x_of(double power) const {
    return left + (right - left) * (power - first_power_) / (last_power_ - first_power_);
  }
  [[nodiscard]] double y_of(double figure) const {
    return bottom - (bottom - top) * figure / tick_ / ticks_;
  }

  [[nodiscard]] std::string axes() const {
    std::string svg;
    for (int tick = 0; tick <= ticks_; ++tick) {
      svg += fmt::format(R"(<path class="grid" d="M{0} {1:.1f}H{2}"/>)"
                         R"(<text x="{3}" y="{1:.1f}" dy="4" text-anchor="end">{4:g}</text>)",
                         left, y_of(tick * tick_), right, left - 6, tick * tick_);
    }
    const int step = static_cast<int>(std::ceil((last_power_ - first_power_) / 4.5));
    for (int power = static_cast<int>(std::ceil(first_power_));
         power <= std::min(last_power_, 63.0); power += step) {
      svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", x_of(power),
                         bottom + 20, format_byte_size(std::size_t{1} << power));
    }
    return svg;
  }

  [[nodiscard]] std::string curve(const series& line) const {
    std::string corners;
    std::string dots;
    for (const row* point : line.points) {
      const double x = x_of(std::log2(point->bytes));
      const double y = y_of(point->figure());
      corners += fmt::format("{:.1f},{:.1f} ", x, y);
      dots += fmt::format(
          R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"><title>{}: {} {}</title></circle>)", x, y,
          format_byte_size(point->bytes), format_with_spread(*point), escaped(point->unit_name()));
    }
    return fmt::format(R"(<polyline points="{}"/>{})", corners, dots);
  }

  std::vector<series> lines_;
  double first_power_ = 64;
  double last_power_ = 0;
  double tick_ = 1;
  int ticks_ = 0;
};

}  // namespace

std::string hierarchy_picture(std::span<const row> rows) {
  struct level {
    std::string_view name;
    selector rows;
    std::string_view style;
  };
  const std::array levels{level{"Registers", {"hierarchy", "registers", ""}, "s1"},
                          level{"Shared memory", {"hierarchy", "shared", "no conflict"}, "s1"},
                          level{"L1 cache", {"hierarchy", "L1", ""}, "s1"},
                          level{"Texture cache", {"hierarchy", "texture", ""}, "s1"},
                          level{"Constant cache", {"hierarchy", "constant", "uniform"}, "s1"},
                          level{"L2 cache", {"hierarchy", "L2", ""}, "s1"},
                          level{"GPU memory", {"hierarchy", "global", "coalesced"}, "s1"},
                          level{"Host: mapped", {"hierarchy", "mapped", ""}, "s2"},
                          level{"Host: pinned", {"copy", "pinned", "", "up"}, "s2"},
                          level{"Host: ferry::copy", {"copy", "ferry", "", "up"}, "s0"},
                          level{"Host: pageable", {"copy", "pageable", "", "up"}, "s2"}};
  double fastest = 10;
  for (const level& each : levels) {
    for (const row* rate : each.rows.all(rows, "GB/s")) {
      fastest = std::max(fastest, rate->figure());
    }
  }
  std::string bars;
  for (const level& each : levels) {
    const std::vector<const row*> rates = each.rows.all(rows, "GB/s");
    const std::vector<const row*> waits = each.rows.all(rows, "ns");
    if (rates.empty()) {
      continue;
    }
    const double rate = rates.front()->figure();
    bars += fmt::format(
        R"(<div class="level"><span>{}</span><span><i class="{}" style="width:{:.1f}%"></i></span>)"
        R"(<b>{}</b><small>{}</small></div>)",
        each.name, each.style, std::max(1.0, 100 * std::log(rate) / std::log(fastest)),
        rate < 1000 ? format_figure(rate) + " GB/s" : format_figure(rate / 1000) + " TB/s",
        waits.empty() ? "" : format_figure(waits.front()->figure()) + " ns");
  }
  return bars.empty() ? ""
                      : "<h3>The memory hierarchy</h3><figure class=\"hierarchy\"><figcaption>Read "
                        "bandwidth on a logarithmic scale, and latency</figcaption>" +
                            bars + "</figure>";
}

std::string speed_against_size(std::span<const row> rows) {
  std::string charts;
  for (const std::string_view direction : {"up", "down"}) {
    const auto points = [&](std::string_view name) {
      return selector{"sweep", name, "cold", direction}.all(rows, "GB/s");
    };
    charts += line_chart({{"ferry, from pageable", points("ferry")},
                          {"pinned cudaMemcpy", points("pinned")},
                          {"pageable cudaMemcpy", points("pageable")}})
                  .html(direction == "up" ? "Host to device, GB/s" : "Device to host, GB/s");
  }
  return charts.empty() ? ""
                        : "<h3>Speed against size</h3><div class=\"charts\">" + charts + "</div>";
}

std::string latency_against_size(std::span<const row> rows) {
  const std::string chart = line_chart({{"", selector{"hierarchy", "chase", ""}.all(rows, "ns")}})
                                .html("A dependent load by working set, ns");
  std::vector<std::string> steps;
  std::ranges::transform(latency_steps(rows), std::back_inserter(steps), format_byte_size);
  return chart.empty()
             ? ""
             : fmt::format("<h3>Latency steps</h3><div class=\"charts\">{}</div>{}", chart,
                           steps.empty() ? ""
                                         : fmt::format("<p>A cache runs out after {}.</p>",
                                                       fmt::join(steps, " and after ")));
}

}  // namespace ferry::tools
