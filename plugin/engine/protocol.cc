#include "engine/protocol.h"

#include "transport/wire.h"

namespace xhost {
namespace {

std::string_view Cut(const std::string& text) {
  return std::string_view(text).substr(0, kMaxReasonBytes);
}

bool Conflict(uint64_t a, uint64_t b) { return a && b && a != b; }

std::string_view TakeLine(std::string_view& text) {
  std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

}  // namespace

std::string Offer::Encode() const {
  BodyWriter body;
  body.Text(tag).Put(kind);
  if (incomplete()) return body.Text(side ? *side : std::string_view()).Take();
  body.Text(Cut(reason)).Put<uint8_t>(cancelled).Put(terms).Put(provenance.origin);
  body.Put(static_cast<uint8_t>(provenance.lookalikes.size()));
  for (const JaxXhost_Origin& lookalike : provenance.lookalikes) body.Put(lookalike);
  for (const JaxXhost_Tie& tie : ties) body.Put(tie);
  return body.Take();
}

std::optional<Offer> Offer::Decode(uint64_t id, std::string_view bytes) {
  BodyReader body(bytes);
  Offer offer;
  offer.id = id;
  offer.tag = body.Text(kMaxTagBytes);
  offer.kind = body.Get<Kind>();
  if (offer.incomplete()) {
    offer.side = std::make_shared<const std::string>(body.Text(kMaxDescriptionBytes));
  } else {
    offer.reason = body.Text(kMaxReasonBytes);
    offer.cancelled = body.Get<uint8_t>();
    offer.terms = body.Get<Terms>();
    offer.provenance.origin = body.Get<JaxXhost_Origin>();
    offer.provenance.lookalikes.resize(body.Get<uint8_t>());
    for (auto& lookalike : offer.provenance.lookalikes) lookalike = body.Get<JaxXhost_Origin>();
    while (body.more() && offer.ties.size() < kMaxLeaves) {
      offer.ties.push_back(body.Get<JaxXhost_Tie>());
    }
  }
  if (!body.ok() || offer.kind > kAsking) return {};
  return offer;
}

std::string Complaint::Encode() const {
  return BodyWriter()
      .Text(tag)
      .Put<uint8_t>(mismatch)
      .Put<uint8_t>(draining)
      .Put<uint8_t>(cancelled)
      .Text(Cut(text))
      .Take();
}

std::optional<Complaint> Complaint::Decode(std::string_view bytes) {
  BodyReader body(bytes);
  Complaint complaint;
  complaint.tag = body.Text(kMaxTagBytes);
  complaint.mismatch = body.Get<uint8_t>();
  complaint.draining = body.Get<uint8_t>();
  complaint.cancelled = body.Get<uint8_t>();
  complaint.text = Printable(body.Text(kMaxReasonBytes), kMaxReasonBytes);
  if (!body.ok()) return {};
  return complaint;
}

bool MergePages(JaxXhost_Pages& ours, const JaxXhost_Pages& theirs) {
  constexpr uint64_t JaxXhost_Pages::* kFields[] = {
      &JaxXhost_Pages::count_plus_one, &JaxXhost_Pages::src_digest, &JaxXhost_Pages::dst_digest};
  for (auto field : kFields) {
    if (Conflict(ours.*field, theirs.*field)) return false;
  }
  for (auto field : kFields) ours.*field |= theirs.*field;
  return true;
}

std::string WithTag(const std::string& tag) {
  return tag.empty() ? "" : " with tag '" + Printable(tag, 200) + "'";
}

std::string ExplainStale(const std::string& tag, const std::string& caller,
                         const std::string& other) {
  return Cat("the two ends of a transfer", WithTag(tag), " are not making the same call: that of ",
             caller, " looks like an earlier one in which ", other,
             " saw the arrays on other devices, or which it refused. Pass the same shardings on "
             "every process. An uncommitted array, such as jnp.zeros(...), or one on "
             "jax.local_devices()[0], lies on another device in each. If the earlier call was "
             "meant to stay inside its process, give it a tag of its own.");
}

std::string ExplainMismatch(const std::string& tag, const View& sender, const View& receiver) {
  auto both = [&](const auto& sent, const auto& expected, const char* cure) {
    return Cat("the two ends of a transfer", WithTag(tag), " disagree: the sender (", sender.name,
               ") has [", sent, "] but the receiver (", receiver.name, ") has [", expected, "]. ",
               cure);
  };
  const Terms &s = sender.terms, &r = receiver.terms;
  auto memory = [](const Terms& terms) { return terms.cuda ? "GPU memory" : "host memory"; };
  if (s.cuda != r.cuda)
    return both(memory(s), memory(r),
                "Use the same kinds of device, and the same staging setting, at both ends.");

  std::string_view sent = sender.description, expected = receiver.description;
  while (!sent.empty() || !expected.empty()) {
    std::string_view a = TakeLine(sent), b = TakeLine(expected);
    auto show = [](std::string_view line) {
      return line.empty() ? "nothing more" : Printable(line);
    };
    if (a != b) {
      return both(
          show(a), show(b),
          "Make the same calls in the same order on both, with the same leaves and options.");
    }
  }

  if (Conflict(s.pages.count_plus_one, r.pages.count_plus_one)) {
    // The first leaf's line shows the shapes, which is where such a count often comes from.
    std::string_view lines = receiver.description;
    TakeLine(lines);
    std::string leaf = Printable(TakeLine(lines));
    auto count = [&](const Terms& terms) {
      if (terms.pages.count_plus_one >> 63)
        return Cat("other counts for some leaves, such as ", leaf);
      return Cat(terms.pages.count_plus_one - 1, " entries along the axis, for ", leaf);
    };
    return both(count(s), count(r), "Make the shapes equal, or pass indices of equal length.");
  }
  for (auto [name, field] : {std::pair{"src_index", &JaxXhost_Pages::src_digest},
                             std::pair{"dst_index", &JaxXhost_Pages::dst_digest}}) {
    if (Conflict(s.pages.*field, r.pages.*field)) {
      return both(Cat("one ", name), Cat("another ", name),
                  "All processes that pass it or hold its side must agree on it; passing none for "
                  "a side that is held means the whole axis.");
    }
  }
  if (s.shape == r.shape) {
    return both("distinct sources", "the same destination for them",
                "Only leaves that share their source and its index may share a destination.");
  }
  return both(Cat(s.size, " bytes"), Cat(r.size, " bytes, cut differently"),
              "Pass specs of the same sizes in the same order on both.");
}

}  // namespace xhost
