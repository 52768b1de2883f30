#include "engine/ledger.h"

namespace xhost {
namespace {

bool IsMeeting(const JaxXhost_Report& report) { return !report.failed && !report.released; }

}  // namespace

void Ledger::Open(const std::shared_ptr<Call>& call, Time now) {
  call->started = now;
  bool connect_only = false;
  for (Message& message : call->messages) {
    message.call = call.get();
    message.since = now;
    Adopt(message);
    connect_only |= message.parcel->connect_only;
  }
  if (call->origin.site) Remember(*call);
  transfers_ += call->counted && !call->refusal && !connect_only && !call->messages.empty();
  calls_.emplace(call.get(), call);
  Touch(*call);
}

void Ledger::Remember(Call& call) {
  std::vector<JaxXhost_Channel> channels;
  for (Message& message : call.messages) {
    if (message.direction() == Direction::kLocal) continue;
    channels.push_back({message.peer(), message.direction() == Direction::kSend});
    message.provenance = history_.Trace(call.origin, call.tag, channels.back());
  }
  history_.Add(call.origin, call.tag, std::move(channels));
}

void Ledger::Adopt(Message& message) {
  message.parcel->id = message.parcel->ticket = ++last_ticket_;
  messages_.emplace(last_ticket_, &message);
}

Message* Ledger::Find(uint64_t ticket) const {
  auto found = messages_.find(ticket);
  return found == messages_.end() ? nullptr : found->second;
}

bool Ledger::Awaits(int peer, const Message& except) const {
  return std::ranges::any_of(messages_, [&](const auto& entry) {
    return entry.second != &except && entry.second->peer() == peer && entry.second->pending();
  });
}

Error Ledger::Stamp(Error error, int peer) {
  error.peer = peer;
  if (error.cause == 0) error.cause = ++last_cause_;
  return error;
}

void Ledger::End(Message& message, Failure error) {
  constexpr size_t kRecorded = 64;
  Parcel& parcel = *message.parcel;
  Call& call = *message.call;
  Touch(call);
  if (error && !message.error) message.error = std::move(error);
  if (message.error && !call.error && !message.orphan) call.error = message.error;

  if (message.terms.cuda && message.transport && parcel.stage != Parcel::kFinished) {
    if (message.state != Message::kStopping)
      message.transport->Abort(message.parcel, *message.error);
    message.state = Message::kStopping;
    return;
  }
  parcel.payload.Close();
  parcel.source.Close();
  parcel.after.clear();
  parcel.done.clear();
  message.state = Message::kEnded;
  messages_.erase(parcel.ticket);

  if (parcel.connect_only || call.refusal || !call.counted) return;
  if (!message.error && parcel.direction == Direction::kSend) bytes_sent_ += parcel.moved;
  if (!message.error && parcel.direction == Direction::kReceive) bytes_received_ += parcel.moved;
  Duration took = Clock::now() - call.started;
  Tally(message, took);
  if (recent_.size() == kRecorded) recent_.pop_front();
  recent_.push_back({parcel.peer, parcel.direction, parcel.tag, message.size(), parcel.moved, took,
                     message.error    ? message.error->message
                     : message.orphan ? "discarded"
                                      : "ok"});
}

void Ledger::Orphan(Message& message) {
  message.parcel->payload.Close();
  message.orphan = true;
  Touch(*message.call);
}

void Ledger::Touch(Call& call) {
  if (!std::exchange(call.dirty, true)) changed_.push_back(&call);
}

Call* Ledger::TakeChanged() {
  if (changed_.empty()) return nullptr;
  Call* call = changed_.back();
  changed_.pop_back();
  return call;  // It stays dirty until Report, so that it cannot be queued twice.
}

void Ledger::Report(Call& call) {
  call.dirty = false;
  bool release = !call.released && call.Reached(JaxXhost_Released);
  bool fail = call.error && !call.failure_reported && call.Reached(JaxXhost_Ended);
  call.failure_reported |= fail;
  if (release) {
    call.released = true;
    call.holds.reset();
    call.side = call.peer_side = nullptr;
    call.guess = nullptr;
  }
  bool met = call.side && !call.error && !call.meeting_reported && call.Reached(JaxXhost_Met);
  call.meeting_reported |= met;
  bool stirred = false;
  if (call.staged && !call.released) {
    for (Message& message : call.messages) stirred |= message.TakeStagingNews();
  }
  if ((release || fail || met || stirred) && call.user_id && options_.reports) {
    reports_.push_back({call.user_id, call.error.has_value(), call.released});
    meetings_ += IsMeeting(reports_.back());
  }
  auto ended = [](const Message& message) { return message.state == Message::kEnded; };
  if (std::ranges::all_of(call.messages, ended)) calls_.erase(&call);
}

void Ledger::DropMeeting(const Call& call) {
  if (!meetings_ || reports_.back().user_id != call.user_id || !IsMeeting(reports_.back())) return;
  reports_.pop_back();
  --meetings_;
}

size_t Ledger::TakeReports(JaxXhost_Report* out, size_t capacity) {
  size_t count = std::min(capacity, reports_.size());
  std::copy_n(reports_.begin(), count, out);
  meetings_ -= std::count_if(out, out + count, IsMeeting);
  reports_.erase(reports_.begin(), reports_.begin() + count);
  return count;
}

}  // namespace xhost
