#include "report/html.hpp"

#include <fmt/format.h>

namespace ferry::tools {

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : printable(std::string(text))) {
    switch (letter) {
      case '&': safe += "&amp;"; break;
      case '<': safe += "&lt;"; break;
      case '>': safe += "&gt;"; break;
      case '"': safe += "&quot;"; break;
      case '\'': safe += "&#39;"; break;
      default: safe += letter;
    }
  }
  return safe;
}

std::string html_table(const text_table& rows, std::size_t text_columns) {
  std::string html = R"(<div class="scroll" tabindex="0"><table>)";
  for (const auto& cells : rows) {
    html += "<tr>";
    for (std::size_t column = 0; column < cells.size(); ++column) {
      html +=
          fmt::format("<{0}{1}>{2}</{0}>", &cells == rows.data() ? "th" : "td",
                      column < text_columns ? "" : R"( class="figure")", escaped(cells[column]));
    }
    html += "</tr>\n";
  }
  return html + "</table></div>\n";
}

}  // namespace ferry::tools
