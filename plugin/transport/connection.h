// Frames over a Stream. It is the transport for parcels in host memory, and carries control frames.
#pragma once

#include <list>
#include <memory>
#include <string>
#include <unordered_map>

#include "transport/stream.h"
#include "transport/transport.h"
#include "transport/wire.h"

namespace xhost {

// When payload last moved to and from a peer, over any connection.
struct Traffic {
  Pulse out;
  Pulse in;
};

// One thread at a time. Frames and parcels may be queued before there is a stream.
class Connection final : public Transport {
 public:
  class Handler {
   public:
    // A failure from either of these two breaks the connection.
    virtual Failure OnFrame(const FrameHeader& header, std::string_view body) = 0;
    virtual Failure OnConfirmed(uint64_t id, uint64_t bytes) = 0;
    // The receive that data with this id belongs to. If null, the data is thrown away.
    virtual std::shared_ptr<Parcel> FindReceive(uint64_t id) = 0;
    // A range of a parcel with late sources has been written.
    virtual void OnRangeWritten(const Parcel& parcel) = 0;

   protected:
    ~Handler() = default;
  };

  Connection(Handler& handler, std::shared_ptr<Traffic> traffic)
      : handler_(handler), traffic_(std::move(traffic)) {}

  void Attach(std::unique_ptr<Stream> stream) { stream_ = std::move(stream); }
  // Closes the stream and returns the parcels that were not fully written.
  std::vector<std::shared_ptr<Parcel>> Detach();
  Stream* stream() const { return stream_.get(); }

  void Send(FrameKind kind, uint64_t id, uint64_t value = 0, std::string_view body = {});
  void Submit(std::shared_ptr<Parcel> parcel) override { Extend(std::move(parcel), 0, {}); }
  void Extend(std::shared_ptr<Parcel> parcel, uint64_t begin, std::vector<Mark>) override;
  void SubmitRange(std::shared_ptr<Parcel> parcel, uint64_t begin, uint64_t end);

  // Each does a bounded amount of work, and says whether it did any.
  Result<bool> Read(Time now);
  bool Write(Time now);

  bool has_output() const { return sent_ < head_.size() || !control_.empty() || !queues_.empty(); }
  // What the peer has announced and not yet sent.
  uint64_t bytes_due() const { return incoming_left_; }
  bool busy() const { return has_output() || bytes_due(); }

 private:
  struct Range {
    std::shared_ptr<Parcel> parcel;
    uint64_t begin, next, end;
  };
  struct Queue {
    std::string tag;
    std::list<Range> ranges;
  };

  void FillHead();
  void Advance(uint64_t bytes);
  void CopyIntoHead(Payload::Access& access);

  Failure Parse(Time now);
  Failure BeginData(const FrameHeader& header);
  Result<size_t> ReadInPlace(size_t readable, Time now);
  void Received(uint64_t bytes, Time now);

  Handler& handler_;
  std::shared_ptr<Traffic> traffic_;
  std::unique_ptr<Stream> stream_;

  // Outgoing, in this order: head_ from sent_ on; the rest of the front range's chunk; control_.
  std::string head_;
  size_t sent_ = 0;
  uint64_t chunk_left_ = 0;
  std::string control_;
  // Tags take turns, a chunk each, so a large transfer holds up only its own channel.
  std::list<Queue> queues_;
  std::unordered_map<std::string_view, std::list<Queue>::iterator> queue_of_tag_;

  // Incoming: buffer_[parsed_, filled_) is unparsed.
  std::vector<char> buffer_;
  size_t parsed_ = 0;
  size_t filled_ = 0;
  std::shared_ptr<Parcel> incoming_;
  uint64_t incoming_at_ = 0;
  uint64_t incoming_left_ = 0;
  Time next_moving_{};
};

inline Error ProtocolError(const std::string& what) {
  return {JaxXhost_PeerFailed, "it broke the protocol (" + what + ")"};
}

}  // namespace xhost
