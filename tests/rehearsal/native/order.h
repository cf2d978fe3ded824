// The order of all that is queued on streams, and the captures that turn such work into graphs.
//
// Each stream has a vector clock: for every stream, how much of its work is known to come earlier. Events carry clocks
// from one stream to another, and a wait of the host carries one to the host. Two accesses to the same memory race if
// one of them writes and neither's clock covers the other.

#pragma once

#include <cstdio>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "machine.h"

// Python reads these through ctypes. Work that is captured counts only as a node, since the host does not launch it.
extern "C" {
std::atomic<long> stand_in_kernels, stand_in_products, stand_in_copies, stand_in_collectives;
std::atomic<long> stand_in_graphs, stand_in_nodes, stand_in_races;
std::atomic<long> stand_in_strays;  // This counts work that bypassed a capture under way, on another stream.
}

namespace {

using Clock = std::map<cudaStream_t, long>;

void merge(Clock& clock, const Clock& other) {
  for (auto [stream, time] : other) clock[stream] = std::max(clock[stream], time);
}

struct Access {
  const char *start, *end;
  bool writes;
  std::string name;
  long time = 0;
};

struct Graph {
  cudaStream_t origin;
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool is_spoilt = false;
  long nodes = 0, collectives = 0;
  std::set<cudaStream_t> streams;
  std::vector<Access> accesses;
  std::vector<cudaEvent_t> external_events;
};

thread_local cudaStreamCaptureMode mode_of_this_thread = cudaStreamCaptureModeGlobal;

class Order {
 public:
  // A device that lags finishes nothing before the host waits for it. That is the worst case for races.
  const bool lags = setting("STAND_IN_LAGS", 0);

  void add_work(cudaStream_t stream, std::atomic<long>& counter) {
    std::lock_guard lock(mutex_);
    streams_[stream].clock[stream]++;
    if (captures(stream)) {
      capture_->nodes++;
      capture_->collectives += &counter == &stand_in_collectives;
    } else {
      counter++;
      stand_in_strays += capture_ != nullptr;
    }
  }

  void touch(cudaStream_t stream, const void* address, size_t bytes, bool writes, const char* name) {
    if (!lags || !bytes) return;
    std::lock_guard lock(mutex_);
    Stream& own = streams_[stream];
    merge(own.clock, host_);
    auto start = static_cast<const char*>(address);
    Access access{start, start + bytes, writes, name, ++own.clock[stream]};
    report_races(access, own.clock);
    own.accesses.push_back(access);
    if (captures(stream)) capture_->accesses.push_back(access);
  }

  // The host's own accesses are not kept, since they come before all that it queues later.
  void touch_from_host(const void* address, size_t bytes, bool writes, const char* name) {
    if (!lags || !bytes) return;
    std::lock_guard lock(mutex_);
    auto start = static_cast<const char*>(address);
    report_races({start, start + bytes, writes, std::string("the host's ") + name}, host_);
  }

  void record(cudaEvent_t event, cudaStream_t stream, bool is_external) {
    std::lock_guard lock(mutex_);
    if (captures(stream) && is_external) {
      streams_[stream].clock[stream]++;
      capture_->external_events.push_back(event);
    } else {
      events_[event] = {streams_[stream].clock, captures(stream) ? capture_->id : 0};
    }
  }

  void forget(cudaEvent_t event) {
    std::lock_guard lock(mutex_);
    events_.erase(event);
  }

  cudaError_t wait(cudaStream_t stream, cudaEvent_t handle) {
    std::lock_guard lock(mutex_);
    if (!events_.count(handle)) return cudaSuccess;
    Event& event = events_[handle];
    if (event.capture && (!capture_ || event.capture != capture_->id)) return spoil(cudaErrorInvalidValue);
    if (!event.capture && captures(stream)) return spoil(cudaErrorStreamCaptureIsolation);
    if (event.capture && !stream) return spoil(cudaErrorStreamCaptureImplicit);
    if (event.capture) capture_->streams.insert(stream);
    merge(streams_[stream].clock, event.clock);
    return cudaSuccess;
  }

  // Without `blocks` this is a query, which a device that lags answers with "not ready".
  cudaError_t host_waits_for(cudaEvent_t handle, bool blocks) {
    std::lock_guard lock(mutex_);
    if (!events_.count(handle)) return cudaSuccess;
    return events_[handle].capture ? spoil(cudaErrorCapturedEvent) : catch_up(events_[handle].clock, blocks);
  }

  cudaError_t host_waits_for(cudaStream_t stream, bool blocks) {
    std::lock_guard lock(mutex_);
    return captures(stream) ? spoil(cudaErrorStreamCaptureUnsupported) : catch_up(streams_[stream].clock, blocks);
  }

  cudaError_t host_waits_for_all() {
    std::lock_guard lock(mutex_);
    if (capture_) return spoil(cudaErrorStreamCaptureUnsupported);
    for (auto& [handle, stream] : streams_) merge(host_, stream.clock);
    return cudaSuccess;
  }

  bool has_time(cudaEvent_t handle) {
    std::lock_guard lock(mutex_);
    return events_.count(handle) && !events_[handle].capture;
  }

  // CUDA forbids allocating and waiting during a capture: on its thread, or on any if its mode is global.
  cudaError_t allow_unsafe_call() {
    std::lock_guard lock(mutex_);
    if (!capture_ || capture_->mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
    if (mode_of_this_thread == cudaStreamCaptureModeRelaxed) return cudaSuccess;
    bool are_both_global = capture_->mode == cudaStreamCaptureModeGlobal && mode_of_this_thread == capture_->mode;
    bool is_forbidden = capture_->thread == std::this_thread::get_id() || are_both_global;
    return is_forbidden ? spoil(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
  }

  cudaError_t begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    std::lock_guard lock(mutex_);
    if (!stream || capture_) return fail(cudaErrorStreamCaptureUnsupported);
    capture_ = new Graph{stream, ++captures_so_far_, mode};
    capture_->streams = {stream};
    return cudaSuccess;
  }

  cudaError_t end_capture(cudaStream_t origin, Graph** result) {
    std::lock_guard lock(mutex_);
    *result = nullptr;
    if (!capture_ || capture_->origin != origin) return fail(cudaErrorStreamCaptureUnmatched);
    Graph* graph = std::exchange(capture_, nullptr);
    bool is_joined = true;
    for (cudaStream_t stream : graph->streams) {
      Clock& clock = streams_[stream].clock;
      is_joined &= clock[stream] <= std::max(streams_[origin].clock[stream], host_[stream]);
    }
    // Captured work has not run, so nothing that follows can race with it.
    for (cudaStream_t stream : graph->streams) merge(host_, streams_[stream].clock);
    if (graph->is_spoilt) return fail(cudaErrorStreamCaptureInvalidated);
    if (!is_joined) return fail(cudaErrorStreamCaptureUnjoined);
    *result = graph;
    return cudaSuccess;
  }

  cudaStreamCaptureStatus capture_status(cudaStream_t stream, Graph** graph) {
    std::lock_guard lock(mutex_);
    *graph = captures(stream) ? capture_ : nullptr;
    if (!*graph) return cudaStreamCaptureStatusNone;
    return capture_->is_spoilt ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  }

  void launch(const Graph& graph, cudaStream_t stream) {
    std::lock_guard lock(mutex_);
    add_work(stream, stand_in_graphs);
    stand_in_nodes += graph.nodes;
    stand_in_collectives += graph.collectives;
    for (auto& each : graph.accesses) touch(stream, each.start, each.end - each.start, each.writes, each.name.c_str());
    for (cudaEvent_t event : graph.external_events) record(event, stream, false);
  }

 private:
  struct Stream {
    Clock clock;
    std::vector<Access> accesses;  // They are in the order of their times.
  };
  struct Event {
    Clock clock;
    unsigned long long capture;  // It is 0 unless the event was last recorded inside a capture.
  };

  bool captures(cudaStream_t stream) { return capture_ && capture_->streams.count(stream); }

  cudaError_t spoil(cudaError_t error) {
    if (capture_) capture_->is_spoilt = true;
    return fail(error);
  }

  cudaError_t catch_up(const Clock& clock, bool blocks) {
    if (cudaError_t error = allow_unsafe_call()) return error;
    for (auto [stream, time] : clock) {
      if (lags && !blocks && host_[stream] < time) return cudaErrorNotReady;
    }
    merge(host_, clock);
    return cudaSuccess;
  }

  void report_races(const Access& access, Clock& clock) {
    for (auto& [handle, stream] : streams_) {
      long known = clock[handle];
      for (auto other = stream.accesses.rbegin(); other != stream.accesses.rend() && other->time > known; ++other) {
        if (other->start >= access.end || access.start >= other->end || !(access.writes || other->writes)) continue;
        if (stand_in_races++ < kMostReports) {
          fprintf(stderr, "Race: %s %s memory that %s %s on stream %p.\n", access.name.c_str(),
                  access.writes ? "writes" : "reads", other->name.c_str(), other->writes ? "writes" : "reads", handle);
        }
        return;
      }
    }
  }

  static constexpr int kMostReports = 50;
  std::recursive_mutex mutex_;
  std::map<cudaStream_t, Stream> streams_;
  std::map<cudaEvent_t, Event> events_;
  Clock host_;
  Graph* capture_ = nullptr;
  unsigned long long captures_so_far_ = 0;
};

// It is never destroyed, since torch uses its streams while the process exits.
Order& order() {
  static Order* instance = new Order;
  return *instance;
}

// Graphs that hold collectives keep NCCL's communicators from closing.
std::atomic<long> graphs_with_collectives;

}  // namespace
