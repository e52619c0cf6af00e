// What each kernel is handed: checked shapes and raw pointers, with nothing of XLA.
//
// jaxsparse/backends/xla.py defines every result. Shapes here are trusted; the *contents* of
// buffers are not. A kernel clamps each count to its capacity, skips rows that lie outside their
// buffer, and writes every element of its results.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace jaxsparse {

inline constexpr int kMaxAxes = 4;
inline constexpr int kMaxRunWidth = 32;
inline constexpr int32_t kMissing = INT32_MAX;  // the row of something that has none
inline constexpr int64_t kMaxCoord = int64_t{1} << 30;
inline constexpr int64_t kMaxCells = int64_t{1} << 62;  // samples x bounding box stays under this
inline constexpr int64_t kMaxReach = int64_t{1} << 14;  // of a stride, a padding or a window
inline constexpr int kStatusSize = 6;

enum class DType { kF16, kBF16, kF32, kF64 };

struct SitesIn {
  const int32_t* coords;  // [capacity, ndim]
  const int32_t* batch;   // [capacity]
  const int32_t* count;   // []
  int64_t capacity;
};

struct SitesOut {
  int32_t* coords;  // [capacity, ndim]
  int32_t* batch;   // [capacity]
  int64_t capacity;
};

// Cells in any order, with repeats.
struct Cells {
  const int32_t* coords;  // [size, ndim]
  const int32_t* batch;   // [size]
  const uint8_t* valid;   // [size]
  int64_t size;
  int ndim;
};

// The neighbours of one row along the last axis. Tap `run * width + b` is present if bit b is set,
// and reads row `first + popcount(bits below b)`. An empty run is all zeros.
struct Run {
  int32_t first;
  uint32_t bits;
};

struct Table {
  const Run* entries;    // [runs, capacity]
  const int32_t* count;  // []: rows from here on are ignored
  int64_t runs, capacity;
  int width;
};

// The cell of each coordinate is floor((point - low) / size), by a correctly rounded division.
struct LocateArgs {
  static constexpr int32_t kFarthest = INT32_MAX - 127;  // where cells saturate, either way
  static constexpr int32_t kNotFinite = INT32_MIN;

  DType dtype;          // float32 or float64
  const void* points;   // [size, ndim]
  const void* lattice;  // [2, ndim]: low, size
  int32_t* cells;       // [size, ndim]
  int64_t size;
  int ndim;
};

struct UniqueSitesArgs {
  Cells cells;
  SitesOut sites;
  int32_t* rows;   // [cells.size]
  int32_t* first;  // [sites.capacity]
  int32_t* sizes;  // [sites.capacity]
  int32_t* info;   // needed rows, box too wide
};

struct HardVoxelizeArgs {
  Cells cells;
  SitesOut sites;
  int32_t* slots;  // [sites.capacity, max_points]
  int32_t* sizes;  // [sites.capacity]
  int32_t* info;   // needed rows, box too wide, dropped points, dropped voxels
  int64_t max_points, max_voxels, batch_size;
};

struct WindowSitesArgs {
  SitesIn in;
  SitesOut out;
  int32_t* info;  // needed rows, box too wide
  int ndim;
  int64_t size[kMaxAxes], strides[kMaxAxes], padding[kMaxAxes], dilation[kMaxAxes];
  int64_t shape[kMaxAxes];  // of the output grid; 0 where it is unbounded
  bool transposed;
};

struct KernelMapArgs {
  SitesIn coarse, fine;
  Run* forward;  // [runs, coarse.capacity]
  Run* reverse;  // [runs, fine.capacity], or null when it is not wanted
  int ndim, width;
  int64_t runs;
  const int64_t* offsets;  // [runs, ndim], in host memory
  int64_t strides[kMaxAxes];
};

// Group g maps input channels [g * group_in, ...) to output channels [g * group_out, ...).
struct ConvShape {
  DType dtype;
  Table table;
  int64_t in_rows, taps, groups, group_in, group_out;
  bool exact;  // float32 products may not be rounded to TF32
};

struct ConvArgs : ConvShape {
  const void* features;  // [in_rows, groups * group_in]
  const void* kernel;    // [taps, group_in, groups * group_out]
  void* out;             // [table.capacity, groups * group_out]; all NaN if the count is negative
};

// The shape is that of the way back, and `kernel` is [taps, group_out, groups * group_in].
struct ConvBackArgs : ConvArgs {};

struct KernelGradArgs : ConvShape {
  const void* features;   // [in_rows, groups * group_in]
  const void* cotangent;  // [table.capacity, groups * group_out]
  void* out;              // [taps, group_in, groups * group_out]
};

struct SegmentSumArgs {
  DType dtype;
  const void* values;   // [size, channels]
  const int32_t* rows;  // [size]
  void* out;            // [capacity, channels]
  int64_t size, capacity, channels;
};

// Per-channel operands and results are float64 beside float64 features, else float32.
struct RowsShape {
  DType dtype;
  const int32_t* count;
  int64_t capacity, channels;
};

struct MomentsArgs : RowsShape {
  const void* x;
  void* out;  // [2, channels]: mean, variance
};

struct AffineArgs : RowsShape {
  const void* x;
  const void* terms;     // [3, channels]: mean, gain, bias
  const void* residual;  // or null
  void* out;
  bool relu;
};

struct AffineSumsArgs : RowsShape {
  const void* cotangent;
  const void* x;
  const void* gate;  // the output of ReLU, or null
  const void* mean;  // [channels]
  void* out;         // [2, channels]
};

struct AffineGradArgs : RowsShape {
  const void* cotangent;
  const void* x;
  const void* gate;    // the output of ReLU, or null
  const void* terms;   // [4, channels]: mean, gain, slope, shift
  void* out;           // on the CPU, the cotangent's own buffer
  void* residual_out;  // or null
};

// Rows of floats that are only copied.
struct ByteRows {
  const char* data;
  int64_t row_bytes;
};

struct ConcatArgs {
  std::vector<ByteRows> parts;  // each of `capacity` rows
  const int32_t* count;
  char* out;  // all NaN if the count is negative
  int64_t capacity;
};

struct RaiseArgs {
  const int32_t* status;  // [kStatusSize]
  int32_t* out;           // []: zero
  std::string_view messages;
};

// Throws the message of a faulted status, which must be in host memory.
void RaiseIfFaulted(const int32_t* status, std::string_view messages);

// The ops of both platforms: X(name in the FFI target, argument struct).
#define JAXSPARSE_OPS(X)             \
  X(locate, LocateArgs)              \
  X(unique_sites, UniqueSitesArgs)   \
  X(hard_voxelize, HardVoxelizeArgs) \
  X(window_sites, WindowSitesArgs)   \
  X(kernel_map, KernelMapArgs)       \
  X(conv, ConvArgs)                  \
  X(kernel_grad, KernelGradArgs)     \
  X(segment_sum, SegmentSumArgs)     \
  X(moments, MomentsArgs)            \
  X(affine, AffineArgs)              \
  X(affine_sums, AffineSumsArgs)     \
  X(affine_grad, AffineGradArgs)     \
  X(raise_fault, RaiseArgs)

// What XLA does well on a GPU is native only on the CPU.
#define JAXSPARSE_CPU_OPS(X) X(concat, ConcatArgs) X(conv_back, ConvBackArgs)

}  // namespace jaxsparse
