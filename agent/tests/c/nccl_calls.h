/* NCCL's side of the profiler interface, written from its documented layouts. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { GROUP = 0x1, COLL = 0x2, P2P = 0x4, PROXY_OP = 0x8, KERNEL_CH = 0x40, GROUP_API = 0x100, COLL_API = 0x200 };
enum { KERNEL_CH_STOP = 22 };

struct event {
    union { uint8_t type_v4; uint64_t type; };
    void *parent;
    int rank;
    union {
        struct {
            uint64_t seq;
            const char *func;
            void *send, *recv;
            size_t count;
            int root;
            const char *datatype;
            uint8_t channels, warps;
            const char *algo, *proto;
            void *group_v5;
        } coll;
        struct { const char *func; void *buffer; const char *datatype; size_t count; int peer; uint8_t channels; } p2p;
        struct { const char *func; size_t count; const char *datatype; int root; void *stream; _Bool captured; } api;
        struct { uint8_t channel; uint64_t timer; } kernel;
    };
};
_Static_assert(sizeof(struct event) == 112 && offsetof(struct event, coll.channels) == 80, "coll");
_Static_assert(offsetof(struct event, p2p.channels) == 60 && offsetof(struct event, kernel.timer) == 32, "p2p");

static struct {
    const char *name;
    union {
        int (*init_v4)(void **, int *, const char *, uint64_t, int, int, int, void *);
        int (*init_v5)(void **, uint64_t, int *, const char *, int, int, int, void *);
    };
    int (*start)(void *, void **, struct event *);
    int (*stop)(void *);
    int (*state)(void *, int, uint64_t *);
    int (*finalize)(void *);
} *plugin;
static void *library;
static int version, mask;

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void sleep_until(double time_s) {
    double left_s = time_s - now_s();
    if (left_s > 0) usleep(left_s * 1e6);
}

static void load(void) {
    assert((library = dlopen(getenv("NCCL_PROFILER_PLUGIN"), RTLD_NOW | RTLD_LOCAL)));
    assert((plugin = dlsym(library, version == 4 ? "ncclProfiler_v4" : "ncclProfiler_v5")));
    assert(!strcmp(plugin->name, "Laggard"));
}

static void *init(uint64_t id, int rank, int size) {
    void *context;
    assert(!(version == 4 ? plugin->init_v4(&context, &mask, NULL, id, 1, size, rank, NULL)
                          : plugin->init_v5(&context, id, &mask, NULL, 1, size, rank, NULL)));
    assert(mask == (COLL | P2P | KERNEL_CH) || !mask);
    return context;
}

/* As in NCCL, whatever an event does not use is left uninitialised. */
static void *start(void *context, int type, void *parent, struct event *event) {
    void *handle = &handle;
    if (version == 4) event->type_v4 = type;
    else event->type = type;
    event->parent = parent;
    assert(!plugin->start(context, &handle, event) && handle != &handle);
    return handle;
}

static void stop(void *handle) { assert(!handle || !plugin->stop(handle)); }

static void *coll_under(void *context, void *parent, const char *func, uint64_t seq, const char *datatype, int channels) {
    struct event event;
    event.coll.seq = seq, event.coll.func = func, event.coll.count = 1 << 20;
    event.coll.datatype = datatype, event.coll.channels = channels;
    void *handle = start(context, COLL, parent, &event);
    stop(handle);
    return handle;
}

static void *coll(void *context, const char *func, uint64_t seq, const char *datatype, int channels) {
    return coll_under(context, NULL, func, seq, datatype, channels);
}

static void *all_reduce(void *context, uint64_t seq, int channels) {
    return coll(context, "AllReduce", seq, "ncclFloat32", channels);
}

/* NCCL announces each kernel before the calls in it. */
static void kernel(void *context) {
    struct event event;
    stop(start(context, GROUP, NULL, &event));
}

/* The job asks for a collective. Version 4 does not tell of that. */
static void *ask(void *context, int captured) {
    struct event event;
    if (version == 4) return NULL;
    void *group = start(context, GROUP_API, NULL, &event);
    event.api.captured = captured;
    return start(context, COLL_API, group, &event);
}

static void *eager_all_reduce(void *context, uint64_t seq, int channels) {
    void *asked = ask(context, 0);
    kernel(context);
    return coll_under(context, asked, "AllReduce", seq, "ncclFloat32", channels);
}

static void *p2p(void *context, const char *func, int peer) {
    struct event event;
    event.p2p.func = func, event.p2p.count = 100, event.p2p.datatype = "ncclBfloat16", event.p2p.peer = peer;
    if (version != 4) event.p2p.channels = 8;
    void *handle = start(context, P2P, NULL, &event);
    stop(handle);
    return handle;
}

static void *begin(void *context, void *call, int channel, uint64_t timer) {
    struct event event;
    event.kernel.channel = channel, event.kernel.timer = timer;
    return start(context, KERNEL_CH, call, &event);
}

static void end(void *channel, uint64_t timer) {
    assert(!channel || !plugin->state(channel, KERNEL_CH_STOP, &timer));
    stop(channel);
}

static void run(void *context, void *call, int channels, uint64_t from, uint64_t to) {
    void *running[64];
    for (int i = 0; i < channels; i++) running[i] = begin(context, call, i, from + i);
    for (int i = 0; i < channels; i++) end(running[i], to - i);
}
