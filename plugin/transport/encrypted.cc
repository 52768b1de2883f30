#include "transport/encrypted.h"

#include <algorithm>

#include "net/tls.h"

namespace xhost {
namespace {

// Encrypted per system call. More saves calls; less keeps the ciphertext in the cache.
constexpr size_t kSealSlice = 256 << 10;
// Decrypted per call, before other peers get their turn.
constexpr size_t kOpenSlice = 1 << 20;
// More than the part of a record that OpenSSL may hold while it waits for the rest.
constexpr size_t kHeldBytes = 17 << 10;
// Each run becomes a record, and a short one costs more than packing it.
constexpr size_t kShortestRecord = 4 << 10;

class EncryptedStream final : public Stream {
 public:
  explicit EncryptedStream(std::unique_ptr<Stream> wire)
      : wire_(std::move(wire)), traits_(wire_->traits()) {
    traits_.shortest_run = kShortestRecord;
  }

  Failure Start(std::string key, bool dialer) {
    auto source = [this](std::span<char> into) { return Pull(into); };
    XHOST_ASSIGN(tls, Tls::Start(std::move(key), dialer, source));
    tls_ = std::move(tls);
    return {};
  }

  const Traits& traits() const override { return traits_; }
  size_t Readable() override { return !dry_ || end_ || wire_->Readable() ? kOpenSlice : 0; }
  size_t Writable() override {
    return tls_->ready() && tls_->output.empty() && wire_->Writable() ? kSealSlice : 0;
  }

  Result<size_t> Read(std::span<const iovec> spans, bool) override {
    size_t total = 0;
    dry_ = false;
    for (const iovec& span : spans) {
      for (std::span rest(static_cast<char*>(span.iov_base), span.iov_len);
           !rest.empty() && !dry_;) {
        Result<size_t> count = tls_->Read(rest);
        if (!count) return total ? total : count;  // The next call fails again.
        dry_ = *count == 0;
        total += *count;
        rest = rest.subspan(*count);
      }
    }
    Flush();
    if (total == 0 && dry_ && end_) return *end_;
    return total;
  }

  // What it takes is ours to deliver, so a rest that the wire has no room for leaves in OnEvents.
  size_t Write(std::span<const iovec> spans) override {
    size_t total = 0, room = Writable();
    for (const iovec& span : spans) {
      // A few bytes over the limit are better than a call of their own.
      size_t size = std::min(span.iov_len, room);
      if (total >= room) break;
      if (tls_->Write({static_cast<const char*>(span.iov_base), size})) {
        dry_ = false;  // So that Read reports it.
        break;
      }
      total += size;
      if (size < span.iov_len) break;
    }
    Flush();
    return total;
  }

  bool Delivered() override { return tls_->output.empty() && wire_->Delivered(); }
  int fd() const override { return wire_->fd(); }

  void OnEvents(uint32_t events) override {
    wire_->OnEvents(events);
    Flush();
  }

  bool PrepareToSleep(bool to_write) override { return !Readable() && !(to_write && Writable()); }
  bool Expect(size_t bytes) override { return wire_->Expect(bytes - std::min(bytes, kHeldBytes)); }

 private:
  size_t Pull(std::span<char> into) {
    if (end_ || !wire_->Readable()) return 0;
    iovec span{into.data(), into.size()};
    Result<size_t> count = wire_->Read({&span, 1}, false);
    if (!count) end_ = count.error();
    return count ? *count : 0;
  }

  void Flush() {
    std::string& output = tls_->output;
    while (sent_ < output.size() && wire_->Writable()) {
      iovec span{output.data() + sent_, output.size() - sent_};
      sent_ += wire_->Write({&span, 1});
    }
    if (sent_ < output.size()) return;
    output.clear();
    sent_ = 0;
  }

  std::unique_ptr<Stream> wire_;
  Traits traits_;
  std::unique_ptr<Tls> tls_;
  size_t sent_ = 0;   // Of tls_->output.
  bool dry_ = false;  // OpenSSL holds no whole record.
  Failure end_;       // The wire's, which waits until all before it has been read.
};

}  // namespace

Result<std::unique_ptr<Stream>> Encrypt(std::unique_ptr<Stream> wire, std::string key,
                                        bool dialer) {
  auto stream = std::make_unique<EncryptedStream>(std::move(wire));
  XHOST_TRY(stream->Start(std::move(key), dialer));
  return std::unique_ptr<Stream>(std::move(stream));
}

}  // namespace xhost
