// The calls that are under way. Every message ends here, exactly once.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <unordered_map>

#include "connect/options.h"
#include "engine/call.h"
#include "engine/tallies.h"

namespace xhost {

// Guarded by the engine's lock.
class Ledger {
 public:
  using Progress = std::function<Time(const Message&)>;  // When a pending message last made any.

  Ledger(const Options& options, Progress last_progress)
      : options_(options), last_progress_(std::move(last_progress)) {}

  void Open(const std::shared_ptr<Call>& call, Time now);
  // Gives a message of an open call its ticket.
  void Adopt(Message& message);
  Message* Find(uint64_t ticket) const;
  const std::unordered_map<Call*, std::shared_ptr<Call>>& calls() const { return calls_; }
  // Whether anything but `except` is waiting for this peer.
  bool Awaits(int peer, const Message& except) const;
  // Gives an error its cause, unless it has one.
  Error Stamp(Error error, int peer);

  // The message must have left its channel's queues. If a GPU stream may still touch its memory,
  // it only begins to stop; call End again when its parcel has finished.
  void End(Message& message, Failure error = {});
  void Orphan(Message& message);
  void Touch(Call& call);

  // A call that has changed since it was last taken, or null.
  Call* TakeChanged();
  // Reports what is new about the call, and forgets it if nothing of it is left.
  void Report(Call& call);
  bool has_reports() const { return !reports_.empty(); }
  // Whether one of them asks for a call to be bound, or to be lent memory.
  bool has_meetings() const { return meetings_; }
  // The call has been bound, so its caller need not be told any more.
  void DropMeeting(const Call& call);
  size_t TakeReports(JaxXhost_Report* out, size_t capacity);

  // For people: "receive from process 1 with tag 'x': waiting for the peer's call, 0 of 8 bytes".
  std::string Describe(const Message& message) const;
  std::string DescribeOthers(const Message& except) const;
  // JSON members: the counters and tallies, and the pending and recent transfers.
  std::string Stats() const;

 private:
  struct Record {
    int peer;
    Direction direction;
    std::string tag;
    uint64_t bytes, moved;
    Duration took;
    std::string outcome;
  };
  // `more` are further members, each with a comma before it.
  static std::string ToJson(const Record& record, std::string_view more = "");
  Duration Idle(const Message& message) const;
  std::string PeerName(const Message& message) const;
  void Tally(const Message& message, Duration took);
  void Remember(Call& call);
  std::vector<const Message*> Pending() const;

  const Options& options_;
  const Progress last_progress_;
  std::unordered_map<Call*, std::shared_ptr<Call>> calls_;
  std::unordered_map<uint64_t, Message*> messages_;
  std::vector<Call*> changed_;
  std::deque<JaxXhost_Report> reports_;
  size_t meetings_ = 0;
  History history_;
  uint64_t last_ticket_ = 0;
  uint64_t last_cause_ = 0;

  uint64_t transfers_ = 0;
  uint64_t bytes_sent_ = 0;
  uint64_t bytes_received_ = 0;
  std::deque<Record> recent_;
  Tallies tallies_;
};

}  // namespace xhost
