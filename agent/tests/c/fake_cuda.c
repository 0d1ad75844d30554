/* A stand-in for the two calls of libcuda.so.1 that say which GPU a thread uses. */
#include <string.h>

static _Thread_local int current;

void set_device(int device) { current = device; }
int cuCtxGetDevice(int *device) { return *device = current, 0; }

/* In text, GPU-abababab-abab-abab-abab-abababababa and the device's number. */
int cuDeviceGetUuid(unsigned char uuid[16], int device) {
    memset(uuid, 0xab, 15);
    uuid[15] = 0xa0 + device;
    return 0;
}
