/* A stand-in for the ways in which real NCCL harms a job or misleads a plugin. Like NCCL, it
 * raises no event unless the plugin asks for some.
 *
 *   nccl_traps VERSION uneven SECONDS  2.27 dies of an uneven all-to-all with kernel events on
 *   nccl_traps VERSION pools COUNT     each communicator takes a pool in /dev/shm, or crashes
 *   nccl_traps VERSION self_send       a send to oneself leaves later calls with earlier times
 *   nccl_traps VERSION graph EAGER     replays of a graph, whose times repeat after an eager call
 *   nccl_traps VERSION wide PEERS      all-to-alls as a send and a receive for each peer
 *   nccl_traps VERSION pipeline        both neighbours of a stage in one kernel
 *   nccl_traps VERSION symmetric SECONDS   collectives that have no kernel event
 *   nccl_traps VERSION gpus COUNT SECONDS  one process with a communicator on each of its GPUs
 *
 * Communicator 1 has the trap. Communicator 2, where there is one, is sound.
 */
#include "nccl_calls.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>

enum { STEPS = 10, POOL_BYTES = 33030144, MAX_PEERS = 1024, MAX_GPUS = 64 };

/* The GPU's timer, which each kernel moves on. */
static uint64_t timer = 1000;

static void run_now(void *context, void *call) {
    run(context, call, 1, timer, timer + 500);
    timer += 1000;
}

static void sound_call(void *context, uint64_t seq) {
    if (mask) run_now(context, eager_all_reduce(context, seq, 1));
}

static int uneven(void) {
    sound_call(init(1, 0, 8), 0);
    if (version != 4 || !(mask & KERNEL_CH)) return 0;
    fputs("Proxy append mismatch\n", stderr);
    return 1;
}

/* All communicators are made first, and each makes its pool at its first call. */
static void pools(int count) {
    void *contexts[MAX_PEERS];
    for (int i = 0; i < count; i++) contexts[i] = init(1 + i, 0, 8);
    for (int i = 0; i < count && mask & KERNEL_CH; i++) {
        int pool = open("/dev/shm", O_TMPFILE | O_RDWR, 0600);
        if (pool < 0 || posix_fallocate(pool, 0, POOL_BYTES)) raise(SIGSEGV);
        sound_call(contexts[i], 0);
    }
}

/* The GPU counts the send to oneself and the proxy does not, so it reads one call behind. */
static void self_send(void) {
    void *context = init(1, 0, 2), *sound = init(2, 0, 2);
    sound_call(context, 0);
    kernel(context);
    p2p(context, "Send", 0), p2p(context, "Recv", 0);
    uint64_t before = timer;
    for (int seq = 1; seq < STEPS; seq++) {
        sound_call(sound, seq);
        run(context, eager_all_reduce(context, seq, 1), 1, before, before + 500);
        before = timer, timer += 1000;
    }
}

/* The host runs ahead, and enqueues every replay before the GPU has finished any. */
static void graph(int eager) {
    void *context = init(1, 0, 2), *captured = ask(context, 1), *replays[STEPS];
    void *first = eager ? eager_all_reduce(context, 0, 1) : NULL;
    for (int i = 0; i < STEPS; i++) kernel(context), replays[i] = coll_under(context, captured, "AllReduce", 1 + i, "ncclFloat32", 1);
    if (eager) run(context, first, 1, timer, timer + 500);
    for (int i = 0; i < STEPS; i++) eager ? run(context, replays[i], 1, timer, timer + 500) : run_now(context, replays[i]);
}

/* The peers take turns on eight channels. The last all-to-all has only one peer. */
static void wide(int peers) {
    void *context = init(1, 0, peers + 1), *sound = init(2, 0, 2), *parts[2 * MAX_PEERS];
    for (int step = 0; step < STEPS; step++) {
        int count = step + 1 < STEPS ? 2 * peers : 2;
        kernel(context);
        for (int i = 0; i < count; i++) parts[i] = p2p(context, i % 2 ? "Recv" : "Send", 1 + i / 2);
        for (int i = 0; i < count; i++) end(begin(context, parts[i], i % 8, timer + i), timer + i + 1);
        timer += 10000;
        sound_call(sound, step);
    }
}

/* The proxy comes to each kernel's second channel only after the next kernel's first has ended. */
static void pipeline(void) {
    void *context = init(1, 1, 3), *parts[STEPS][4];
    for (int step = 0; step < STEPS; step++) {
        kernel(context);
        for (int i = 0; i < 4; i++) parts[step][i] = p2p(context, i % 2 ? "Recv" : "Send", i / 2 * 2);
    }
    for (int step = 0; step <= STEPS; step++)
        for (int i = 0; i < 4; i++) {
            int of = step - i / 2;
            if (of >= 0 && of < STEPS) end(begin(context, parts[of][i], i / 2, 1000 * (of + 1)), 1000 * (of + 1) + 500);
        }
}

static void symmetric(double seconds) {
    void *context = init(1, 0, 2), *sound = init(2, 0, 2);
    for (int seq = 0; seq < STEPS + 20 * seconds; seq++, usleep(seconds ? 50000 : 0)) {
        timer = now_s() * 1e9;
        ask(context, 0);
        sound_call(sound, seq);
    }
}

/* The second communicator meets the GPUs in the opposite order, where the driver can tell them. */
static void gpus(int count, double seconds) {
    void (*set_device)(int) = dlsym(RTLD_DEFAULT, "set_device");
    void *contexts[2][MAX_GPUS];
    for (int id = 0; id < 2; id++)
        for (int i = 0; i < count; i++) {
            int gpu = id && set_device ? count - 1 - i : i;
            if (set_device) set_device(gpu);
            contexts[id][gpu] = init(1 + id, gpu, count);
        }
    for (int seq = 0; seq < STEPS + 20 * seconds; seq++, usleep(seconds ? 50000 : 0)) {
        timer = now_s() * 1e9;
        for (int i = 0; i < 2 * count; i++) sound_call(contexts[i % 2][i / 2], seq);
    }
}

int main(int count, char **words) {
    assert(count >= 3);
    version = atoi(words[1]);
    const char *mode = words[2];
    int first = count > 3 ? atoi(words[3]) : 0, second = count > 4 ? atoi(words[4]) : 0;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    load();
    if (!strcmp(mode, "uneven")) return uneven() || sleep(first);
    else if (!strcmp(mode, "pools")) pools(first);
    else if (!strcmp(mode, "self_send")) self_send();
    else if (!strcmp(mode, "graph")) graph(first);
    else if (!strcmp(mode, "wide")) wide(first);
    else if (!strcmp(mode, "pipeline")) pipeline();
    else if (!strcmp(mode, "symmetric")) symmetric(first);
    else if (!strcmp(mode, "gpus")) gpus(first, second);
    else return 2;
    return 0;
}
