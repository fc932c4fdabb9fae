/* The access checker. Kernels compiled with -fsanitize=thread report each load and store here, rather than to
 * ThreadSanitizer. It aborts on a race between threads of one launch, whatever order they ran in, on a read of shared
 * memory that the block has not written, and on any access to memory that a GPU could not reach. */
#ifndef WEFT_EMULATED_CHECKER_H
#define WEFT_EMULATED_CHECKER_H

#include <cstddef>

namespace emulated {

/* A launch is checked if any library with checked kernels has been loaded. */
void begin_checked_launch();
void begin_checked_block();
void end_checked_launch();

extern bool checking;
void record_access(const void *start, size_t size_bytes, bool write, const void *caller);

inline void check_access(const void *start, size_t size_bytes, bool write, const void *caller) {
    if (checking) record_access(start, size_bytes, write, caller);
}

} // namespace emulated

#endif
