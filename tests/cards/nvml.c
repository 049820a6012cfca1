/* Two NVIDIA GPUs, as NVML and CUDA would list them. Handles 1 and 2 are the GPUs, 3 and 4 MIG instances. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6 };
typedef struct { char legacy[16]; unsigned domain, bus, device; } Pci;

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return !strcpy(out, "580.65"); }
int nvmlDeviceGetCount_v2(unsigned *out) { return !(*out = 2); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *out) { return !(*out = index + 1); }
int nvmlDeviceGetMaxPcieLinkGeneration(long gpu, unsigned *out) { return !(*out = 5); }
int nvmlDeviceGetCurrPcieLinkWidth(long gpu, unsigned *out) { return NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(long gpu, unsigned *out) { return !(*out = 7); }

int nvmlDeviceGetMigDeviceHandleByIndex(long gpu, unsigned slot, long *out) {
  *out = 3 + slot;
  return slot < 2 ? 0 : NOT_FOUND;
}

int nvmlDeviceGetMigMode(long gpu, unsigned *current, unsigned *pending) {
  *current = *pending = 1;
  return gpu == 1 && getenv("TEST_NVML_MIG") ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetPciInfo_v3(long gpu, Pci *out) {
  *out = (Pci){.bus = 0xcf + gpu};
  return 0;
}

int nvmlDeviceGetMemoryInfo(long gpu, unsigned long long *total_free_used) {
  total_free_used[0] = 80ull << 30;
  total_free_used[1] = 1 << 20;
  return 0;
}

int nvmlDeviceGetName(long gpu, char *out, unsigned size) {
  return !strcpy(out, gpu == 1 && getenv("TEST_NVML_MIXED") ? "NVIDIA T4" : "NVIDIA H100");
}

int nvmlDeviceGetUUID(long gpu, char *out, unsigned size) {
  return !sprintf(out, "%s-%02lx000000-0000-0000-0000-000000000000", gpu > 2 ? "MIG" : "GPU", gpu - 1);
}

/* CUDA puts the faster card, the second, first. */
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *out) { return !(*out = 2); }
int cuDeviceGet(int *out, int ordinal) { *out = 1 - ordinal; return 0; }
int cuDeviceGetUuid(char *out, int device) { memset(out, 0, 16); out[0] = device; return 0; }
