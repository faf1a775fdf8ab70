// OpenBLAS is opened when it is first needed, not linked. Its usual build starts a thread for each core as it loads,
// each of which spins for a tenth of a second, and the one setting that tames them is shared by the whole process.
// Linking it would charge that to every program, whether it multiplies or not.

#include "kernel/blas.hpp"

#include <coterie/base/error.hpp>

#include <dlfcn.h>
#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <type_traits>

#include <cblas.h>

namespace coterie::detail::kernels {
namespace {

constexpr const char* soname = "libopenblas.so.0";

/// Confines this thread to the core that it is on. OpenBLAS starts no more threads than its loader has cores, and
/// unlike setting `OPENBLAS_NUM_THREADS` this is safe beside other threads.
class OnOneCore {
 public:
  OnOneCore() {
    const int core = sched_getcpu();
    if (core < 0 || sched_getaffinity(0, sizeof before_, &before_) != 0) return;
    cpu_set_t one{};
    CPU_SET(static_cast<std::size_t>(core), &one);
    confined_ = sched_setaffinity(0, sizeof one, &one) == 0;
  }
  OnOneCore(const OnOneCore&) = delete;
  OnOneCore& operator=(const OnOneCore&) = delete;
  ~OnOneCore() {
    if (confined_) sched_setaffinity(0, sizeof before_, &before_);
  }

 private:
  cpu_set_t before_{};
  bool confined_ = false;
};

[[noreturn]] void refuse_library() {
  const char* why = dlerror();  // NOLINT(concurrency-mt-unsafe): its text is per thread in glibc and musl
  throw Error(Code::failed_precondition, std::string("cannot load OpenBLAS: ") + (why != nullptr ? why : soname));
}

/// Opens OpenBLAS. Prefers a copy that the host has loaded already, with whatever settings the host gave it.
void* open_library() {
  constexpr int mode = RTLD_LAZY | RTLD_LOCAL;
  if (void* loaded = dlopen(soname, mode | RTLD_NOLOAD)) return loaded;
  const OnOneCore confined;
  if (void* built_against = dlopen((std::string(COTERIE_OPENBLAS_DIR) + soname).c_str(), mode)) return built_against;
  if (void* installed = dlopen(soname, mode)) return installed;
  refuse_library();
}

template <class Function>
Function* symbol(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (address == nullptr) refuse_library();
  return reinterpret_cast<Function*>(address);
}

/// OpenBLAS has a table of buffers for twice the threads that it was built for. With more callers it corrupts memory or
/// ends the process. A sequential build may lack locks altogether: Debian's gives wrong results with two callers.
std::ptrdiff_t most_callers(int build, const char* configuration) {
  const char* const key = "MAX_THREADS=";
  const char* found = std::strstr(configuration, key);
  if (build == OPENBLAS_SEQUENTIAL) return 1;
  return found != nullptr ? std::clamp(std::strtol(found + std::strlen(key), nullptr, 10), 1L, 4096L) : 16;
}

/// A semaphore. The standard one can miss a wake-up in libstdc++ before version 16.
class Callers {
 public:
  explicit Callers(std::ptrdiff_t most) : free_(most) {}

  void lock() {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [this] { return free_ != 0; });
    --free_;
  }
  void unlock() {
    const std::lock_guard lock(mutex_);
    ++free_;
    freed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  std::ptrdiff_t free_;
};

struct Library {
  void* handle = open_library();
  decltype(&cblas_sgemm) sgemm = symbol<decltype(cblas_sgemm)>(handle, "cblas_sgemm");
  decltype(&cblas_dgemm) dgemm = symbol<decltype(cblas_dgemm)>(handle, "cblas_dgemm");
  decltype(&cblas_sgemv) sgemv = symbol<decltype(cblas_sgemv)>(handle, "cblas_sgemv");
  decltype(&cblas_dgemv) dgemv = symbol<decltype(cblas_dgemv)>(handle, "cblas_dgemv");
  int (*own_threads)() = symbol<int()>(handle, "openblas_get_num_threads");
  int build = symbol<int()>(handle, "openblas_get_parallel")();
  int (*get_omp_threads)() = build == OPENBLAS_OPENMP ? symbol<int()>(handle, "omp_get_max_threads") : nullptr;
  void (*set_omp_threads)(int) = build == OPENBLAS_OPENMP ? symbol<void(int)>(handle, "omp_set_num_threads") : nullptr;
  mutable Callers callers{most_callers(build, symbol<char*()>(handle, "openblas_get_config")())};
};

const Library& library() {
  static const auto* const loaded = new Library;  // a kernel may still run while the process exits
  return *loaded;
}

template <class T, class Gemm, class Gemv>
void call(const Product<T>& p, Gemm gemm, Gemv gemv) {
  const auto narrow = [](std::size_t size) { return static_cast<blasint>(size); };
  const auto form = [](bool transposed) { return transposed ? CblasTrans : CblasNoTrans; };
  // y = matrix x, where the matrix has `rows` rows once it is transposed. GEMM would first copy the whole matrix.
  const auto times_vector = [&](Matrix<T> matrix, std::size_t rows, const T* x, std::size_t x_step,
                                std::size_t y_step) {
    gemv(CblasRowMajor, form(matrix.transposed), narrow(matrix.transposed ? p.k : rows),
         narrow(matrix.transposed ? rows : p.k), 1, matrix.data, narrow(matrix.leading), x, narrow(x_step), 0, p.c,
         narrow(y_step));
  };

  if (p.m != 1 && p.n != 1) {
    gemm(CblasRowMajor, form(p.a.transposed), form(p.b.transposed), narrow(p.m), narrow(p.n), narrow(p.k), 1, p.a.data,
         narrow(p.a.leading), p.b.data, narrow(p.b.leading), 0, p.c, narrow(p.c_leading));
    return;
  }
  // Some releases multiply what was in y by zero, which leaves a NaN there.
  for (std::size_t i = 0; i < p.m * p.n; ++i) p.c[p.n == 1 ? i * p.c_leading : i] = 0;
  if (p.n == 1) {
    times_vector(p.a, p.m, p.b.data, p.b.row_stride(), p.c_leading);
  } else {
    times_vector({p.b.data, p.b.leading, !p.b.transposed}, p.n, p.a.data, p.a.column_stride(), 1);
  }
}

template <class T, class Gemm, class Gemv>
void multiply(const Product<T>& product, Gemm gemm, Gemv gemv) {
  const Library& blas = library();
  const std::lock_guard admitted(blas.callers);
  if (blas.build == OPENBLAS_OPENMP) {
    // OpenMP's thread count belongs to the calling thread, so the host's other threads never see the change.
    const int before = blas.get_omp_threads();
    blas.set_omp_threads(1);
    call(product, gemm, gemv);
    blas.set_omp_threads(before);
  } else {
    call(product, gemm, gemv);
  }
}

}  // namespace

bool blas_wants_callers_threads() {
  const Library& blas = library();
  return blas.build == OPENBLAS_OPENMP || (blas.build == OPENBLAS_THREAD && blas.own_threads() == 1);
}

void blas_multiply(const Product<float>& product) { multiply(product, library().sgemm, library().sgemv); }
void blas_multiply(const Product<double>& product) { multiply(product, library().dgemm, library().dgemv); }

}  // namespace coterie::detail::kernels
