/* Rust's standard library calls these, which glibc exports only from 2.33. They stay inside the
 * plugin. On 64-bit Linux the kernel's `struct stat` is glibc's. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HIDDEN __attribute__((visibility("hidden")))

HIDDEN int stat64(const char *path, struct stat64 *out) {
    return syscall(SYS_newfstatat, AT_FDCWD, path, out, 0);
}

HIDDEN int fstat64(int file, struct stat64 *out) { return syscall(SYS_fstat, file, out); }
