/* A stand-in for libnvidia-ml.so.1 and libcuda.so.1. Every call reads its answer from the file
 * STATE, whose lines are `key=value`. A missing key is "not supported"; `key=!N` is error N. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef long Handle; /* 1 + index for a card; that + 100 * (1 + slot) for a MIG instance */
enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, NO_FUNCTION = 13 };
int fake_references;

static int text(Handle card, const char *name, char *out, unsigned size) {
    char key[64], line[512];
    int length = snprintf(key, sizeof key, "%ld.%s=", card, name), status = NOT_SUPPORTED;
    FILE *file = fopen(STATE, "r");
    if (!file) return 999;
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, length)) continue;
        line[strcspn(line, "\n")] = 0;
        status = line[length] == '!' ? atoi(line + length + 1) : OK;
        snprintf(out, size, "%s", line + length);
    }
    fclose(file);
    return status;
}

static int wide(Handle card, const char *name, u64 *out) {
    char value[32];
    int status = text(card, name, value, sizeof value);
    if (status == OK) *out = strtoull(value, NULL, 0);
    return status;
}

static int number(Handle card, const char *name, unsigned *out) {
    u64 value = 0;
    int status = wide(card, name, &value);
    *out = value;
    return status;
}

static unsigned setting(const char *name) {
    unsigned value;
    number(0, name, &value);
    return value;
}

int nvmlInitWithFlags(unsigned flags) {
    while (setting("hang")) usleep(10000);
    int error = setting("init_error");
    if (!error) fake_references++;
    return error;
}
int nvmlShutdown(void) { fake_references--; return OK; }
const char *nvmlErrorString(int code) { return "fake failure"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(0, "driver", out, size); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(0, "count", out); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *out) {
    char lost[8];
    *out = index + 1;
    return text(*out, "lost", lost, sizeof lost) == OK ? 15 : OK;
}
int nvmlDeviceGetName(Handle h, char *out, unsigned size) { return text(h, "name", out, size); }
int nvmlDeviceGetUUID(Handle h, char *out, unsigned size) { return text(h, "uuid", out, size); }
int nvmlDeviceGetPciInfo_v3(Handle h, char *out) { return text(h, "pci", out + 36, 32); }
int nvmlDeviceGetCudaComputeCapability(Handle h, unsigned *major, unsigned *minor) {
    number(h, "minor", minor);
    return number(h, "major", major);
}
int nvmlDeviceGetMigMode(Handle h, unsigned *now, unsigned *pending) { return number(h, "mig", now); }
int nvmlDeviceGetMaxMigDeviceCount(Handle h, unsigned *out) { *out = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Handle h, unsigned slot, Handle *out) {
    char uuid[96];
    *out = h + 100 * (slot + 1);
    return text(*out, "uuid", uuid, sizeof uuid) == OK ? OK : NOT_FOUND;
}
int nvmlDeviceGetUtilizationRates(Handle h, unsigned *out) { return number(h, "utilization", out); }
int nvmlDeviceGetClockInfo(Handle h, int kind, unsigned *out) { return number(h, "clock", out); }
int nvmlDeviceGetMaxClockInfo(Handle h, int kind, unsigned *out) { return number(h, "max_clock", out); }
int nvmlDeviceGetPowerUsage(Handle h, unsigned *out) { return number(h, "power_mw", out); }
int nvmlDeviceGetEnforcedPowerLimit(Handle h, unsigned *out) { return number(h, "power_limit_mw", out); }
int nvmlDeviceGetPowerManagementDefaultLimit(Handle h, unsigned *out) { return number(h, "default_limit_mw", out); }
int nvmlDeviceGetTemperature(Handle h, int sensor, unsigned *out) { return number(h, "temperature", out); }
int nvmlDeviceGetTemperatureV(Handle h, unsigned *out) {
    return setting("old_api") ? NO_FUNCTION : number(h, "temperature", out + 2);
}
int nvmlDeviceGetCurrentClocksThrottleReasons(Handle h, u64 *out) { return wide(h, "reasons", out); }
int nvmlDeviceGetCurrentClocksEventReasons(Handle h, u64 *out) {
    return setting("old_api") ? NO_FUNCTION : wide(h, "reasons", out);
}

int nvmlDeviceGetMemoryInfo_v2(Handle h, u64 *out) { /* version, total, reserved, free, used */
    if (setting("old_api")) return NO_FUNCTION;
    if ((unsigned)out[0] != 0x02000028) return 25;
    wide(h, "total", out + 1);
    wide(h, "reserved", out + 2);
    int status = wide(h, "used", out + 4);
    out[3] = out[1] - out[2] - out[4];
    return status;
}
int nvmlDeviceGetMemoryInfo(Handle h, u64 *out) { /* total, free, used with reserved */
    u64 reserved = 0;
    wide(h, "total", out);
    wide(h, "reserved", &reserved);
    int status = wide(h, "used", out + 2);
    out[2] += reserved;
    out[1] = out[0] - out[2];
    return status;
}

typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
int nvmlDeviceGetComputeRunningProcesses_v2(Handle h, unsigned *count, Process *out) {
    char list[400], *at = list;
    int status = text(h, "processes", list, sizeof list), step;
    unsigned found = 0, room = *count;
    Process process = {0};
    if (status != OK) return status;
    for (; sscanf(at, "%u:%llu %n", &process.pid, &process.memory, &step) == 2; at += step) {
        if (!process.pid) process.pid = getpid();
        if (found < room) out[found] = process;
        found++;
    }
    *count = found;
    return found > room ? INSUFFICIENT_SIZE : OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Handle h, unsigned *count, Process *out) {
    return setting("old_api") ? NO_FUNCTION : nvmlDeviceGetComputeRunningProcesses_v2(h, count, out);
}

/* CUDA's driver API. `cuda_order` has one digit for each device: the index of its card. */
int cuDeviceGetCount(int *out) {
    char order[16] = "";
    int status = text(0, "cuda_order", order, sizeof order);
    *out = strlen(order);
    return status;
}
int cuDeviceGet(int *out, int ordinal) {
    char order[16];
    int status = text(0, "cuda_order", order, sizeof order);
    *out = order[ordinal] - '0';
    return status;
}
int cuDeviceGetUuid_v2(unsigned char *out, int device) {
    char uuid[96], *at = uuid + 4;
    int status = text(device + 1, "uuid", uuid, sizeof uuid);
    for (int i = 0; i < 16; i++, at += 2) {
        if (*at == '-') at++;
        sscanf(at, "%2hhx", out + i);
    }
    return status;
}
