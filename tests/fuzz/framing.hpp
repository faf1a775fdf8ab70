#pragma once

// From messages of the data plane to their bytes, and back.

#include <span>
#include <string>
#include <vector>

#include "link/frame_reader.hpp"
#include "link/frame_writer.hpp"

namespace fuzz {

inline void append(std::string& out, std::span<const std::byte> bytes) {
  for (const std::byte byte : bytes) out += static_cast<char>(byte);
}

inline std::string frames_of(const coterie::detail::DataMessage& message) {
  coterie::detail::FrameWriter writer;
  writer.add_message(message);
  std::string bytes;
  while (!writer.empty()) {
    writer.write_next([&](auto headers, auto chunk) {
      append(bytes, headers);
      append(bytes, chunk);
      return headers.size() + chunk.size();
    });
  }
  return bytes;
}

/// The messages in some frames, up to the first that is malformed.
inline std::vector<coterie::detail::DataMessage> messages_in(std::string_view frames,
                                                             std::shared_ptr<coterie::detail::Allocator> allocator) {
  struct Collector final : coterie::detail::FrameReader::Sink {
    void on_control(std::span<const std::byte> /*bytes*/) override {}
    void on_message(coterie::detail::DataMessage&& message) override { messages.push_back(std::move(keep(message))); }
    std::vector<coterie::detail::DataMessage> messages;
  } collector;

  coterie::detail::FrameReader reader;
  reader.allocate_from(std::move(allocator));
  try {
    reader.feed(std::as_bytes(std::span(frames)), collector);
  } catch (const coterie::Error& error) {
    if (error.code() != coterie::Code::data_loss && error.code() != coterie::Code::resource_exhausted) throw;
  }
  return std::move(collector.messages);
}

}  // namespace fuzz
