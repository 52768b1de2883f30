// The fuzzer's input: a list of steps, in which the peer's bytes mix with this process's own calls.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace xhost::test {

// Any bytes are a script. Returns how many of its calls succeeded.
int RunScript(std::string_view script);

struct Seed {
  std::string script;
  int successes;
};

// Correct conversations, from which the fuzzer starts.
std::vector<Seed> Seeds();

// What it has found, from wire_corpus.txt.
std::vector<std::string> Corpus();

}  // namespace xhost::test
