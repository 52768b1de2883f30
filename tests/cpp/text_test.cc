#include "base/text.h"

#include <gtest/gtest.h>

namespace xhost {
namespace {

TEST(Printable, KeepsOrdinaryText) {
  for (const char* text : {"", "layers/0/w: f32[2,3]", "größe 重み 🙂", "back\\slash"}) {
    EXPECT_EQ(Printable(text), text);
  }
}

TEST(Printable, EscapesWhatCouldDisturbATerminalOrADecoder) {
  const std::pair<std::string_view, const char*> cases[] = {
      {{"a\0b", 3}, R"(a\x00b)"},
      {"\r\n\x1b[2J\x7f", R"(\x0d\x0a\x1b[2J\x7f)"},
      {"\xc2\x9b", R"(\xc2\x9b)"},                  // A C1 control.
      {"\xe2\x80\xae", R"(\xe2\x80\xae)"},          // Right-to-left override.
      {"\xe2\x81\xa6", R"(\xe2\x81\xa6)"},          // Left-to-right isolate.
      {"\xe2\x80\xa8", R"(\xe2\x80\xa8)"},          // Line separator.
      {"\xc0\xaf", R"(\xc0\xaf)"},                  // Overlong.
      {"\xed\xa0\x80", R"(\xed\xa0\x80)"},          // A surrogate.
      {"\xf4\x90\x80\x80", R"(\xf4\x90\x80\x80)"},  // Beyond Unicode.
      {"\xe9\x87", R"(\xe9\x87)"},                  // Truncated.
      {"\x80z\xff", R"(\x80z\xff)"},
  };
  for (const auto& [text, wanted] : cases) {
    EXPECT_EQ(Printable(text), wanted);
    EXPECT_EQ(Printable(wanted), wanted);
  }
}

TEST(Printable, CutsBetweenCharacters) {
  EXPECT_EQ(Printable("abcd", 4), "abcd");
  EXPECT_EQ(Printable("abcde", 4), "abcd...");
  EXPECT_EQ(Printable("abc重み", 4), "abc重...");
}

TEST(Json, QuotesWhatPrintableGives) { EXPECT_EQ(Json("a\"b\\c\n"), R"("a\"b\\c\\x0a")"); }

}  // namespace
}  // namespace xhost
