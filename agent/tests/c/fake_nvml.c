/* A stand-in for libnvidia-ml.so.1, written from NVML's documented layouts.
 *
 *     cc -shared -fPIC -O2 -pthread -o libnvidia-ml.so.1 fake_nvml.c
 *
 * It plays the file named by FAKE_NVML_SCRIPT, and sees a change to it within 0.1 s. Replace the
 * file by renaming. Each line is `WHO KEY VALUE...`, and a later line overrides an earlier one.
 *
 *   WHO    a GPU's index, or `*` for all of them and for the library itself
 *   KEY    library: count, driver, init
 *          GPU:     handle, uuid, name, power (mW), mean_power, utilization, clock, throttle,
 *                   temperature, pcie_generation, pcie_width, gpm (0 or 1), sm, tensor,
 *                   field_N (as this driver numbers it), field_N.L (on NVLink L alone), pids, xids (to add one, append it),
 *                   and `all`, for every call about the GPU
 *   VALUE  a number or text, or: `error CODE`; `hang` (until the script changes); `rate N` (rises
 *          by N a second); `wave HIGH LOW PERIOD_S DUTY`
 *
 * A GPU's UUID is its `uuid`, a dash and its index. The time-throttled fields follow `throttle`, on
 * the drivers that have them. It is a Hopper: the old totals of NVLink errors succeed, with zero.
 */
#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID = 2, UNSUPPORTED = 3, TOO_SMALL = 7, TIMEOUT = 10 };
enum { MAX_GPUS = 128, MAX_RULES = 512, TEXT = 256, EVERY = -1 };

static const char *DEFAULTS[] = {
    "* count 1",          "* driver 590.48.01",  "* init 0",
    "* handle 0",         "* uuid GPU-fake",     "* name NVIDIA H100 80GB HBM3",
    "* power 550000",     "* mean_power 500000", "* utilization 100",
    "* clock 1980",       "* throttle 0",        "* temperature 60",
    "* pcie_width 16",    "* pcie_generation 5", "* gpm 1",
    "* sm 80",            "* tensor 50",         "* pids",
    "* xids",             "* field_3 0",         "* field_4 0",
    "* field_38 0",       "* field_45 0",        "* field_52 0",
    "* field_59 0",       "* field_94 0",        "* field_138 rate 1000",
    "* field_139 rate 1000", "* field_142 0",    "* field_143 0",
    "* field_144 0",      "* field_145 0",      "* field_91 18",
    "* field_161 0",      "* field_162 0",       "* field_163 0",
};
static const uint64_t THROTTLE_BITS[] = {0x4, 0x20, 0x40, 0x80};

struct rule { int gpu; char key[32], value[TEXT]; };
struct gpu { double throttled_ns[4], counted_s; int xids_given; };
struct event_set { struct gpu *gpu; };
struct gpm_sample { struct gpu *gpu; double time_s; };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct rule rules[MAX_RULES];
static int rule_count;
static struct gpu gpus[MAX_GPUS];
static struct stat script;
static double checked_s, started_s;

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void add_rule(const char *line) {
    char who[16];
    struct rule rule = {0};
    if (rule_count == MAX_RULES || sscanf(line, "%15s %31s %255[^\n]", who, rule.key, rule.value) < 2) return;
    rule.gpu = who[0] == '*' ? EVERY : atoi(who);
    if (who[0] != '#') rules[rule_count++] = rule;
}

static void reload(void) {
    double now = now_s();
    if (now - checked_s < 0.1) return;
    checked_s = now;
    if (!started_s) started_s = now;
    const char *path = getenv("FAKE_NVML_SCRIPT");
    struct stat seen = {0};
    if (path) stat(path, &seen);
    if (rule_count && seen.st_ino == script.st_ino && seen.st_size == script.st_size &&
        !memcmp(&seen.st_mtim, &script.st_mtim, sizeof seen.st_mtim)) return;
    script = seen;
    rule_count = 0;
    for (size_t i = 0; i < sizeof DEFAULTS / sizeof *DEFAULTS; i++) add_rule(DEFAULTS[i]);
    FILE *file = path ? fopen(path, "re") : NULL;
    char line[2 * TEXT];
    while (file && fgets(line, sizeof line, file)) add_rule(line);
    if (file) fclose(file);
}

static const char *find(int gpu, const char *key) {
    for (struct rule *rule = rules + rule_count; rule-- > rules;)
        if (rule->key[0] == key[0] && (rule->gpu == EVERY || rule->gpu == gpu) && !strcmp(rule->key, key))
            return rule->value;
    return NULL;
}

/* Copies a key's value to `value`, or plays its error or hang. */
static int text(struct gpu *gpu, const char *key, char value[TEXT]) {
    for (;; usleep(50000)) {
        pthread_mutex_lock(&mutex);
        reload();
        const char *all = gpu ? find(gpu - gpus, "all") : NULL;
        const char *found = all ? all : find(gpu ? gpu - gpus : EVERY, key);
        strcpy(value, found ? found : "error 3");
        pthread_mutex_unlock(&mutex);
        if (strcmp(value, "hang")) return strncmp(value, "error", 5) ? SUCCESS : atoi(value + 5);
    }
}

static int number(struct gpu *gpu, const char *key, double *out) {
    char value[TEXT];
    double high, low, period_s, duty;
    int status = text(gpu, key, value);
    *out = strtod(value, NULL);
    if (value[0] == 'r') *out = strtod(value + 4, NULL) * (now_s() - started_s);
    if (value[0] == 'w' && sscanf(value, "wave %lf %lf %lf %lf", &high, &low, &period_s, &duty) == 4) {
        double periods = now_s() / period_s;
        *out = periods - (int64_t)periods < duty ? high : low;
    }
    return status;
}

static int whole(struct gpu *gpu, const char *key, unsigned *out) {
    double value;
    int status = number(gpu, key, &value);
    if (!status) *out = value;
    return status;
}

static int string(struct gpu *gpu, const char *key, char *out, unsigned size) {
    char value[TEXT];
    int status = text(gpu, key, value);
    return status ? status : (unsigned)snprintf(out, size, "%s", value) >= size ? TOO_SMALL : SUCCESS;
}

int nvmlInit_v2(void) { return whole(NULL, "init", &(unsigned){0}); }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return string(NULL, "driver", out, size); }
int nvmlDeviceGetCount_v2(unsigned *out) { return whole(NULL, "count", out); }
int nvmlDeviceGetName(struct gpu *gpu, char *out, unsigned size) { return string(gpu, "name", out, size); }
int nvmlDeviceGetPowerUsage(struct gpu *gpu, unsigned *out) { return whole(gpu, "mean_power", out); }
int nvmlDeviceGetUtilizationRates(struct gpu *gpu, unsigned out[2]) { return whole(gpu, "utilization", out); }
int nvmlDeviceGetCurrPcieLinkGeneration(struct gpu *gpu, unsigned *out) { return whole(gpu, "pcie_generation", out); }
int nvmlDeviceGetCurrPcieLinkWidth(struct gpu *gpu, unsigned *out) { return whole(gpu, "pcie_width", out); }
int nvmlGpmQueryDeviceSupport(struct gpu *gpu, unsigned out[2]) { return whole(gpu, "gpm", &out[1]); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **out) {
    if (index >= MAX_GPUS) return INVALID;
    *out = &gpus[index];
    return whole(*out, "handle", &(unsigned){0});
}

int nvmlDeviceGetUUID(struct gpu *gpu, char *out, unsigned size) {
    int status = string(gpu, "uuid", out, size - 5);
    if (!status) sprintf(out + strlen(out), "-%d", (int)(gpu - gpus));
    return status;
}

int nvmlDeviceGetClockInfo(struct gpu *gpu, int clock, unsigned *out) {
    return clock == 1 ? whole(gpu, "clock", out) : UNSUPPORTED;
}

int nvmlDeviceGetTemperature(struct gpu *gpu, int sensor, unsigned *out) {
    return sensor == 0 ? whole(gpu, "temperature", out) : INVALID;
}

int nvmlDeviceGetCurrentClocksEventReasons(struct gpu *gpu, uint64_t *out) {
    double mask, now = now_s();
    int status = number(gpu, "throttle", &mask);
    if (status) return status;
    *out = mask;
    for (int i = 0; i < 4; i++)
        if (gpu->counted_s && *out & THROTTLE_BITS[i]) gpu->throttled_ns[i] += (now - gpu->counted_s) * 1e9;
    gpu->counted_s = now;
    return SUCCESS;
}

struct field {
    unsigned id, scope;
    int64_t timestamp, latency;
    int type, status;
    union { unsigned narrow; uint64_t wide; } value;
};
_Static_assert(sizeof(struct field) == 40, "nvmlFieldValue_t");

static int driver_is_from(const char *version) {
    char driver[TEXT];
    text(NULL, "driver", driver);
    return strverscmp(driver, version) >= 0;
}

/* Which of THROTTLE_BITS a field times, or -1. Three came in driver 575, and moved in 580.82. */
static int throttle_field(unsigned id) {
    if (id < 251) return id == 74 ? 0 : id == 75 ? 1 : -1;
    unsigned first = driver_is_from("580.82") ? 269 : 251;
    return driver_is_from("575") && id >= first && id < first + 3 ? (int)(id - first + 1) : -1;
}

static int is_of_one_link(unsigned id) { return (id >= 161 && id <= 163) || (id >= 213 && id <= 219); }

int nvmlDeviceGetFieldValues(struct gpu *gpu, int count, struct field *fields) {
    for (struct field *field = fields; field < fields + count; field++) {
        if (field->id == 186) {
            field->type = 1;
            field->status = whole(gpu, "power", &field->value.narrow);
            continue;
        }
        char key[32];
        double value;
        int reason = throttle_field(field->id);
        field->type = 3;
        snprintf(key, sizeof key, "field_%u.%u", field->id, field->scope);
        field->status = is_of_one_link(field->id) ? number(gpu, key, &value) : UNSUPPORTED;
        snprintf(key, sizeof key, "field_%u", field->id);
        if (field->status == UNSUPPORTED) field->status = number(gpu, key, &value);
        if (is_of_one_link(field->id) && field->scope >= 18) field->status = INVALID;
        /* In driver 570 these are settings of power smoothing, which rise when someone raises them. */
        if (field->id >= 251 && field->id <= 253 && driver_is_from("570") && !driver_is_from("575"))
            field->status = SUCCESS, value = 1e9 * (now_s() - started_s);
        if (field->status == UNSUPPORTED && reason >= 0) field->status = SUCCESS, value = gpu->throttled_ns[reason];
        /* Traffic is counted for each of 18 links, unless all are asked for. */
        if ((field->id == 138 || field->id == 139) && field->scope != UINT_MAX) value /= 18;
        field->value.wide = value;
    }
    return SUCCESS;
}

/* Reads up to `most` numbers from a key. */
static int list(struct gpu *gpu, const char *key, unsigned *numbers, int most, int *count) {
    char value[TEXT], *rest = value;
    int status = text(gpu, key, value), length;
    for (*count = 0; *count < most && sscanf(rest, "%u%n", &numbers[*count], &length) == 1; ++*count) rest += length;
    return status;
}

struct process { unsigned pid; uint64_t memory; unsigned gpu_instance, compute_instance; };
_Static_assert(sizeof(struct process) == 24, "nvmlProcessInfo_t");

/* The first process that is listed has the most memory. */
int nvmlDeviceGetComputeRunningProcesses_v3(struct gpu *gpu, unsigned *room, struct process *out) {
    unsigned pids[32], given = *room;
    int count, status = list(gpu, "pids", pids, 32, &count);
    if (status) return status;
    *room = count;
    if (given < *room) return TOO_SMALL;
    for (int i = 0; i < count; i++) out[i] = (struct process){pids[i], (64ull - i) << 30, UINT_MAX, UINT_MAX};
    return SUCCESS;
}

int nvmlEventSetCreate(struct event_set **out) { return *out = calloc(1, sizeof **out), SUCCESS; }
int nvmlEventSetFree(struct event_set *set) { return free(set), SUCCESS; }

int nvmlDeviceRegisterEvents(struct gpu *gpu, uint64_t types, struct event_set *set) {
    set->gpu = gpu;
    return types == 0x8 ? whole(gpu, "xids", &(unsigned){0}) : UNSUPPORTED;
}

struct event { struct gpu *gpu; uint64_t type, data; unsigned gpu_instance, compute_instance; };

int nvmlEventSetWait_v2(struct event_set *set, struct event *out, unsigned timeout_ms) {
    unsigned xids[TEXT / 2];
    int count, status = list(set->gpu, "xids", xids, TEXT / 2, &count);
    if (status) return status;
    if (set->gpu->xids_given >= count) {
        if (timeout_ms) usleep(timeout_ms * 1000);
        return TIMEOUT;
    }
    *out = (struct event){set->gpu, 0x8, xids[set->gpu->xids_given++], UINT_MAX, UINT_MAX};
    return SUCCESS;
}

int nvmlGpmSampleAlloc(struct gpm_sample **out) { return *out = calloc(1, sizeof **out), SUCCESS; }
int nvmlGpmSampleFree(struct gpm_sample *sample) { return free(sample), SUCCESS; }

int nvmlGpmSampleGet(struct gpu *gpu, struct gpm_sample *sample) {
    unsigned supported;
    int status = whole(gpu, "gpm", &supported);
    *sample = (struct gpm_sample){gpu, now_s()};
    return status ? status : supported ? SUCCESS : UNSUPPORTED;
}

struct gpm_request {
    unsigned version, count;
    struct gpm_sample *first, *second;
    struct { unsigned id; int status; double value; const char *short_name, *long_name, *unit; } metrics[210];
};
_Static_assert(sizeof(struct gpm_request) == 8424, "nvmlGpmMetricsGet_t");

int nvmlGpmMetricsGet(struct gpm_request *request) {
    if (request->second->time_s - request->first->time_s <= 0.1) return INVALID;
    for (unsigned i = 0; i < request->count; i++) {
        unsigned id = request->metrics[i].id;
        const char *key = id == 2 ? "sm" : id == 5 ? "tensor" : "unknown";
        request->metrics[i].status = number(request->first->gpu, key, &request->metrics[i].value);
        request->metrics[i].short_name = request->metrics[i].long_name = key;
        request->metrics[i].unit = "%";
    }
    return SUCCESS;
}
