/* A stand-in for the xe kernel driver, preloaded so that Intel's real user-mode driver takes its hardware path.
 * No command executes.
 *
 * XE_ROOT       The folder, made by hosts.py, that is shown in place of the GPUs' part of /dev and /sys.
 * XE_REFUSE     "import" or "bind": the step at which another card's memory is refused with ENOMEM.
 * XE_SMALL_BAR  Set: only 256 MiB of each card is visible to the CPU.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "xe_drm.h"

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define STARTS(text, prefix) !strncmp(text, prefix, sizeof prefix - 1)
#define DESCRIPTORS 1024
#define USED_BYTES (1 << 28)

/* A device node is a file that holds these numbers. */
typedef struct { unsigned minor, id, ip_major, ip_minor, gib, tiles; } Card;

static Card cards[DESCRIPTORS];
static struct { uint64_t size; int on_card, foreign; } buffers[1 << 16];
static unsigned exported[DESCRIPTORS];
static unsigned handles;

static const char *moved(const char *path) {
  static __thread char to[4096];
  if (!path || !getenv("XE_ROOT")) return path;
  if (!(STARTS(path, "/dev/dri") || STARTS(path, "/sys/bus/pci") || STARTS(path, "/sys/devices/pci") ||
        STARTS(path, "/sys/dev/char/226") || STARTS(path, "/sys/class/drm")))
    return path;
  snprintf(to, sizeof to, "%s%s", getenv("XE_ROOT"), path);
  return to;
}

static Card *card_of(int fd) { return fd >= 0 && fd < DESCRIPTORS && cards[fd].id ? &cards[fd] : NULL; }

int open(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int fd = REAL(open)(moved(path), flags, va_arg(rest, int));
  va_end(rest);
  char text[64] = "";
  if (fd >= 0 && fd < DESCRIPTORS && STARTS(path, "/dev/dri") && pread(fd, text, sizeof text - 1, 0) > 0) {
    Card *c = &cards[fd];
    sscanf(text, "%u %x %u %u %u %u", &c->minor, &c->id, &c->ip_major, &c->ip_minor, &c->gib, &c->tiles);
  }
  return fd;
}

int close(int fd) {
  if (card_of(fd)) cards[fd].id = 0;
  return REAL(close)(fd);
}

int fstat(int fd, struct stat *out) {
  int code = REAL(fstat)(fd, out);
  if (card_of(fd)) out->st_rdev = makedev(226, cards[fd].minor);
  return code;
}

void *mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset) {
  if (!card_of(fd)) return REAL(mmap)(at, size, protection, flags, fd, offset);
  return REAL(mmap)(at, size, protection, (flags & MAP_FIXED) | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

int open64(const char *, int, ...) __attribute__((alias("open")));
void *mmap64(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap")));
int __open_2(const char *path, int flags) { return open(path, flags, 0); }
int __open64_2(const char *path, int flags) { return open(path, flags, 0); }
int fstat64(int fd, struct stat64 *out) { return fstat(fd, (struct stat *)out); }
DIR *opendir(const char *path) { return REAL(opendir)(moved(path)); }
FILE *fopen(const char *path, const char *mode) { return REAL(fopen)(moved(path), mode); }
FILE *fopen64(const char *path, const char *mode) { return fopen(path, mode); }
int access(const char *path, int mode) { return REAL(access)(moved(path), mode); }
ssize_t readlink(const char *path, char *out, size_t size) { return REAL(readlink)(moved(path), out, size); }
int stat(const char *path, struct stat *out) { return REAL(stat)(moved(path), out); }
int stat64(const char *path, struct stat64 *out) { return REAL(stat64)(moved(path), out); }
int lstat64(const char *path, struct stat64 *out) { return REAL(lstat64)(moved(path), out); }
char *realpath(const char *path, char *out) { return REAL(realpath)(moved(path), out); }
char *__realpath_chk(const char *path, char *out, size_t size) { return realpath(path, out); }

static size_t config(Card *card, void *out) {
  uint64_t info[] = {5, card->id, card->gib ? DRM_XE_QUERY_CONFIG_FLAG_HAS_VRAM : 0, 65536, 48, 2};
  memcpy(out, info, sizeof info);
  return sizeof info;
}

static size_t engines(Card *card, struct drm_xe_query_engines *out) {
  int classes[] = {DRM_XE_ENGINE_CLASS_RENDER, DRM_XE_ENGINE_CLASS_COPY, DRM_XE_ENGINE_CLASS_COMPUTE};
  out->num_engines = 3 * card->tiles;
  for (unsigned n = 0; n < out->num_engines; n++)
    out->engines[n].instance = (struct drm_xe_engine_class_instance){.engine_class = classes[n % 3], .gt_id = n / 3};
  return sizeof *out + out->num_engines * sizeof out->engines[0];
}

static size_t memory_regions(Card *card, struct drm_xe_query_mem_regions *out) {
  uint64_t bytes = (uint64_t)card->gib << 30;
  out->num_mem_regions = bytes ? 1 + card->tiles : 1;
  out->mem_regions[0] = (struct drm_xe_mem_region){.min_page_size = 4096, .total_size = 16ull << 30};
  for (unsigned n = 1; n < out->num_mem_regions; n++)
    out->mem_regions[n] = (struct drm_xe_mem_region){
        .mem_class = DRM_XE_MEM_REGION_CLASS_VRAM, .instance = n, .min_page_size = 65536, .total_size = bytes,
        .used = USED_BYTES, .cpu_visible_size = getenv("XE_SMALL_BAR") ? 1 << 28 : bytes};
  return sizeof *out + out->num_mem_regions * sizeof out->mem_regions[0];
}

static size_t tiles(Card *card, struct drm_xe_query_gt_list *out) {
  out->num_gt = card->tiles;
  for (unsigned n = 0; n < out->num_gt; n++)
    out->gt_list[n] = (struct drm_xe_gt){
        .tile_id = n, .gt_id = n, .reference_clock = 19200000, .near_mem_regions = card->gib ? 2 << n : 1,
        .far_mem_regions = !!card->gib, .ip_ver_major = card->ip_major, .ip_ver_minor = card->ip_minor};
  return sizeof *out + out->num_gt * sizeof out->gt_list[0];
}

/* Vector units in each subslice. Alchemist has twice as many, of half the width. */
static unsigned units(Card *card) { return card->ip_major == 12 ? 16 : 8; }

static size_t firmware_table(Card *card, void *out) {
  /* Key, length and value: 5 slices, 20 subslices, their units, 8 threads in each, and other sizes. */
  uint32_t table[][3] = {{1, 1, 5}, {2, 1, 20}, {3, 1, units(card)}, {10, 1, 12}, {11, 1, 4}, {15, 1, 8},
                         {23, 1, 1}, {24, 1, 1}, {62, 1, 32}, {64, 1, 1024}, {65, 1, 128}};
  memcpy(out, table, sizeof table);
  return sizeof table;
}

static size_t topology(Card *card, uint32_t *out) {
  uint32_t masks[][2] = {{DRM_XE_TOPO_DSS_GEOMETRY, 0xfffff}, {DRM_XE_TOPO_DSS_COMPUTE, 0xfffff},
                         {DRM_XE_TOPO_EU_PER_DSS, (1 << units(card)) - 1}, {DRM_XE_TOPO_L3_BANK, 0xffff}};
  for (unsigned n = 0; n < 4 * card->tiles; n++)
    memcpy(out + 3 * n, (uint32_t[]){masks[n % 4][0] << 16 | n / 4, 4, masks[n % 4][1]}, 12);
  return 48 * card->tiles;
}

static int query(Card *card, struct drm_xe_device_query *query) {
  uint64_t storage[128] = {0};
  void *answer = storage;
  size_t size;
  switch (query->query) {
  case DRM_XE_DEVICE_QUERY_CONFIG: size = config(card, answer); break;
  case DRM_XE_DEVICE_QUERY_ENGINES: size = engines(card, answer); break;
  case DRM_XE_DEVICE_QUERY_MEM_REGIONS: size = memory_regions(card, answer); break;
  case DRM_XE_DEVICE_QUERY_GT_LIST: size = tiles(card, answer); break;
  case DRM_XE_DEVICE_QUERY_HWCONFIG: size = firmware_table(card, answer); break;
  case DRM_XE_DEVICE_QUERY_GT_TOPOLOGY: size = topology(card, answer); break;
  case DRM_XE_DEVICE_QUERY_ENGINE_CYCLES:
    ((struct drm_xe_query_engine_cycles *)answer)->width = 64;
    size = sizeof(struct drm_xe_query_engine_cycles);
    break;
  default: errno = EINVAL; return -1;
  }
  if (query->size) memcpy((void *)query->data, answer, size);
  query->size = size;
  return 0;
}

static int refuse(const char *step) {
  if (!getenv("XE_REFUSE") || strcmp(getenv("XE_REFUSE"), step)) return 0;
  errno = ENOMEM;
  return -1;
}

static int bind_buffer(struct drm_xe_vm_bind *bind) {
  if (bind->num_binds == 1 && buffers[bind->bind.obj].foreign && refuse("bind")) return -1;
  struct drm_xe_sync *syncs = (void *)bind->syncs;
  for (unsigned n = 0; n < bind->num_syncs; n++)
    if (syncs[n].type == DRM_XE_SYNC_TYPE_USER_FENCE) *(uint64_t *)syncs[n].addr = syncs[n].timeline_value;
  return 0;
}

int ioctl(int fd, unsigned long request, void *argument) {
  Card *card = card_of(fd);
  if (!card) return REAL(ioctl)(fd, request, argument);
  struct drm_xe_gem_create *created = argument;
  struct drm_prime_handle *shared = argument;
  switch ((unsigned)request) {
  case DRM_IOCTL_VERSION: strcpy(((struct drm_version *)argument)->name, "xe"); return 0;
  case DRM_IOCTL_XE_DEVICE_QUERY: return query(card, argument);
  case DRM_IOCTL_XE_VM_CREATE: ((struct drm_xe_vm_create *)argument)->vm_id = ++handles; return 0;
  case DRM_IOCTL_XE_VM_BIND: return bind_buffer(argument);
  case DRM_IOCTL_XE_EXEC_QUEUE_CREATE: ((struct drm_xe_exec_queue_create *)argument)->exec_queue_id = ++handles; return 0;
  case DRM_IOCTL_XE_GEM_CREATE:
    created->handle = ++handles;
    buffers[created->handle].size = created->size;
    buffers[created->handle].on_card = !(created->placement & 1); /* Region 0 is the host's memory. */
    return 0;
  case DRM_IOCTL_PRIME_HANDLE_TO_FD:
    shared->fd = memfd_create("dmabuf", MFD_CLOEXEC);
    exported[shared->fd % DESCRIPTORS] = shared->handle;
    return ftruncate(shared->fd, buffers[shared->handle].size);
  case DRM_IOCTL_PRIME_FD_TO_HANDLE:
    shared->handle = ++handles;
    buffers[shared->handle].foreign = buffers[exported[shared->fd % DESCRIPTORS]].on_card;
    return buffers[shared->handle].foreign ? refuse("import") : 0;
  default: return 0;
  }
}
