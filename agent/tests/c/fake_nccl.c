/* A stand-in for NCCL. It loads the library named by NCCL_PROFILER_PLUGIN, and plays NCCL's
 * orders of calls. Version 4 needs LAGGARD_NCCL_KERNEL_EVENTS=1.
 *
 *   fake_nccl VERSION orders            sound and unsound orders, each in a group of its own
 *   fake_nccl VERSION threads CALLS     four application threads and their proxies
 *   fake_nccl VERSION sealed CALLS      the same, and dies of any system call or allocation
 *   fake_nccl VERSION rank RANK SIZE SLOW_RANK START_S SECONDS STUCK_RANK
 *                                       one rank of a job with 50 ms steps, in real time
 *   fake_nccl VERSION load RANK PER_S SECONDS
 *   fake_nccl VERSION bench CHANNELS    prints processor nanoseconds for each callback
 */
#include "nccl_calls.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

/* The headers that come with glibc 2.17 lack it. */
#ifndef SECCOMP_RET_KILL_PROCESS
#define SECCOMP_RET_KILL_PROCESS 0x80000000U
#endif

enum { POOL = 32768, THREADS = 4 };

static _Thread_local int sealed;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *malloc(size_t size) { return sealed ? __builtin_trap(), NULL : __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return sealed ? __builtin_trap(), NULL : __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return sealed ? __builtin_trap(), NULL : __libc_realloc(old, size); }

/* From here on this thread may only exit. Any other system call kills the process. */
static void seal(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    assert(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    assert(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}));
    sealed = 1;
}

static void orders(void) {
    struct event event;
    void *context, *call, *channel;

    /* 1: the usual order, under ancestors that were not asked for. */
    context = init(1, 2, 4);
    assert(start(context, GROUP, NULL, &event));
    event.api.captured = 1;
    assert(version == 4 || start(context, COLL_API, NULL, &event));
    run(context, coll(context, "ReduceScatter", 7, "ncclFloat64", 4), 4, 100, 200);
    run(context, coll(context, NULL, 8, NULL, 1), 1, 300, 400);

    /* 2: channels seen one at a time. */
    call = all_reduce(context = init(2, 2, 4), 0, 32);
    for (int i = 0; i < 32; i++) end(begin(context, call, i, 131 - i), 200 + i);

    /* 3: sends and receives with fewer channels than announced, and peers that cannot be. */
    context = init(3, 2, 4);
    void *parts[] = {p2p(context, "Send", 3), p2p(context, "Send", 3), p2p(context, "Recv", 3), p2p(context, "Send", 1)};
    for (int i = 0; i < 4; i++) run(context, parts[i], i < 2 ? 2 : 1, 100, 200);
    assert(!p2p(context, "Send", -1) && !p2p(context, "Send", 4));

    /* 4: children that never come, come in part, or never end. */
    all_reduce(context = init(4, 2, 4), 0, 2);
    run(context, all_reduce(context, 1, 4), 2, 100, 200);
    begin(context, all_reduce(context, 2, 1), 0, 300);

    /* 5: foreign, null and repeated events around one sound call. */
    call = all_reduce(context = init(5, 2, 4), 0, 1);
    assert(!start((void *)0xdeadbeef, PROXY_OP, (void *)0xdeadbeef, &event));
    assert(!all_reduce((void *)0xdeadbeef, 1, 1) && !all_reduce(NULL, 1, 1));
    assert(!begin(context, NULL, 0, 1) && !begin(context, &event, 0, 1) && !begin(context, call, 64, 1));
    assert(!plugin->start(context, NULL, &event) && !plugin->start(context, &channel, NULL) && !channel);
    end(call, 999), end(&event, 999);
    assert(!plugin->state(NULL, KERNEL_CH_STOP, NULL) && !plugin->stop(NULL) && !plugin->finalize(&event));
    channel = begin(context, call, 0, 100);
    assert(!begin(context, channel, 1, 1) && !plugin->state(channel, 9, NULL));
    end(channel, 200), end(channel, 999);
    assert(!begin(context, call, 0, 1));

    /* 6: a child so late that its parent's place has been reused. */
    call = all_reduce(context = init(6, 2, 4), 0, 2);
    channel = begin(context, call, 0, 50);
    void *newest = NULL;
    for (int seq = 1; seq <= POOL; seq++) newest = all_reduce(context, seq, 1);
    assert(!begin(context, call, 1, 1));
    void *sound = begin(context, newest, 0, 100);
    end(channel, 999), end(sound, 200);

    /* 7: one channel with no times. */
    call = all_reduce(context = init(7, 2, 4), 0, 2);
    channel = begin(context, call, 0, 100), sound = begin(context, call, 1, 0);
    assert(!plugin->state(sound, KERNEL_CH_STOP, NULL));
    end(channel, 200);

    /* 8 and 9: a child after its communicator has gone, then unloading and reloading. */
    call = all_reduce(context = init(8, 2, 4), 0, 1);
    assert(!plugin->finalize(context) && !plugin->finalize(context));
    run(context, call, 1, 100, 200);
    assert(!dlclose(library));
    load();
    void *again = init(9, 2, 4);
    assert(!all_reduce(context, 1, 1));
    run(again, all_reduce(again, 0, 1), 1, 100, 200);

    /* Communicators come and go without using anything up. */
    for (int i = 0; i < 3000; i++) assert((context = init(100 + i, 0, 1 + i % 9)) && !plugin->finalize(context));
}

struct lane { void *context; _Atomic(void *) calls[POOL / THREADS]; };
static int calls, seals;
static uint64_t origin;

static void *application(void *argument) {
    struct lane *lane = argument;
    if (seals) seal();
    for (int seq = 0; seq < calls; seq++)
        lane->calls[seq] = seq % 2 ? (kernel(lane->context), p2p(lane->context, "Send", 1)) : eager_all_reduce(lane->context, seq / 2, 2);
    if (seals) syscall(SYS_exit, 0);
    return NULL;
}

static void *proxy(void *argument) {
    struct lane *lane = argument;
    if (seals) seal();
    for (int seq = 0; seq < calls; seq++) {
        while (!lane->calls[seq])
            if (!seals) sched_yield();
        run(lane->context, lane->calls[seq], 2, origin + 1000 * seq, origin + 1000 * seq + 500);
    }
    if (seals) syscall(SYS_exit, 0);
    return NULL;
}

static void threads(void) {
    static struct lane lanes[THREADS];
    pthread_t ids[2 * THREADS];
    assert(calls <= POOL / THREADS);
    origin = now_s() * 1e9;
    for (int i = 0; i < THREADS; i++) lanes[i].context = init(i, 0, 2);
    for (int i = 0; i < 2 * THREADS; i++) assert(!pthread_create(&ids[i], NULL, i % 2 ? proxy : application, &lanes[i / 2]));
    for (int i = 0; i < 2 * THREADS; i++) pthread_join(ids[i], NULL);
}

/* Every rank works out the same timeline, and stamps its own part. Timers differ between ranks,
 * but for a job that gets stuck, whose start may lie in the past. */
static void rank(int self, int size, int slow, double step_s, double seconds, int stuck) {
    void *context = init(0xabcdef, self, size);
    double last_s = step_s + seconds, skew_s = stuck < 0 ? 1000.0 * self : 0;
    unsigned seed = 1;
    for (uint64_t seq = 0; step_s < last_s || stuck >= 0; seq++) {
        double own_s = 0, longest_s = 0;
        for (int other = 0; other < size; other++) {
            double compute_s = (other == slow ? 0.052 : 0.040) + 0.001 * rand_r(&seed) / RAND_MAX;
            if (other == self) own_s = compute_s;
            if (compute_s > longest_s) longest_s = compute_s;
        }
        if (step_s >= last_s && self == stuck) pause();
        void *channel = begin(context, all_reduce(context, seq, 1), 0, (step_s + own_s + skew_s) * 1e9);
        if (step_s >= last_s) pause();
        sleep_until(step_s += longest_s + 0.01);
        end(channel, (step_s + skew_s) * 1e9);
    }
}

/* One-second steps, of which a tenth is spent in collectives, in four groups and on eight channels. */
static void steady(int self, int per_s, double seconds) {
    void *contexts[4];
    for (int group = 0; group < 4; group++) contexts[group] = init(0x9e3779b97f4a7c15 * (1 + group + 4 * self), self, 8);
    double from_s = now_s();
    for (uint64_t seq = 0; seq < per_s * seconds; seq++) {
        double start_s = from_s + seq / per_s + (0.1 + 0.9 * (seq % per_s) / per_s) + 1e-5 * rand() / RAND_MAX;
        if (seq % (per_s / 20 + 1) == 0) sleep_until(start_s + 0.1);
        run(contexts[seq % 4], all_reduce(contexts[seq % 4], seq / 4, 8), 8, start_s * 1e9, (start_s + 0.1 / per_s) * 1e9);
    }
}

/* Only callbacks that do work are counted, though the time includes stopEvent's too. */
static void bench(int channels) {
    void *context = init(1, 0, 8);
    clock_t from = clock();
    enum { ROUNDS = 2000000 };
    for (uint64_t seq = 0; seq < ROUNDS; seq++) {
        void *call = eager_all_reduce(context, seq, channels);
        assert(call);
        run(context, call, channels, 1000 * seq + 1, 1000 * seq + 900);
    }
    int callbacks = (version == 4 ? 2 : 4) + 2 * channels;
    printf("%.1f\n", (clock() - from) * 1e9 / CLOCKS_PER_SEC / ROUNDS / callbacks);
}

int main(int count, char **words) {
    assert(count >= 3);
    version = atoi(words[1]);
    const char *mode = words[2];
    double n[6] = {0};
    for (int i = 3; i < count && i < 9; i++) n[i - 3] = atof(words[i]);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    load();
    if (!strcmp(mode, "orders")) orders();
    else if (!strcmp(mode, "threads") || !strcmp(mode, "sealed")) calls = n[0], seals = mode[0] == 's', threads();
    else if (!strcmp(mode, "rank")) rank(n[0], n[1], n[2], n[3], n[4], n[5]);
    else if (!strcmp(mode, "load")) steady(n[0], n[1], n[2]);
    else if (!strcmp(mode, "bench")) bench(n[0]);
    else return 2;
    return 0;
}
