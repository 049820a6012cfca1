/* A Level Zero driver with no hardware behind it, loaded by the real loader through ZE_ENABLE_ALT_DRIVERS.
 *
 * TEST_DRIVER_GPUS    One line a GPU: PCI bus, family, integrated, tiles, MiB, free MiB, then its name.
 * TEST_DRIVER_FAULTS  Words, each between spaces:
 *   peer-residency    With two GPUs visible, memory cannot be made resident on the peer: the false OOM.
 *   peer-import       The same step fails as an invalid argument.
 *   pair-allocation   With two GPUs visible, the allocation itself fails, and no debug key helps.
 *   mirror            With two GPUs visible, each allocation takes as much host RAM.
 *   corrupt           Copies between GPUs flip a bit.
 *   corrupt-own       Copies from the host to the last GPU on the bus flip a bit.
 *   no-sysman         Sysman does not start, as under an old loader.
 *   no-usable         The extension for usable memory is unknown, as before 26.18. "masked-no-usable": under a mask.
 *   abort             zeInit aborts, with the words of Intel's driver.
 *   terse             PCI and memory properties, and Sysman, are unsupported.
 *   reversed          The mask numbers the GPUs backwards, unlike Intel's driver.
 *   hang:F, crash:F   In function F. With "pair-" in front, only when two GPUs are visible.
 * TEST_DRIVER_BUILD   The build number.
 */
#include <level_zero/ze_ddi.h>
#include <level_zero/zes_ddi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MOST 16
#define MIB (1ull << 20)

typedef struct { unsigned bus, family, integrated, tiles, mib, free_mib, shown_tiles; char name[256]; } Gpu;
typedef struct Device { Gpu *gpu; int tile; struct Device *subdevices; } Device; /* tile -1: the whole GPU */
typedef struct { char *start; size_t size; Device *owner; } Block;

static Gpu gpus[MOST];
static Device devices[MOST], tiles[MOST][MOST];
static Block blocks[256];
static unsigned gpu_count, visible_gpus, device_count, block_count, families[MOST], family_count, sysman_started;

static int is(const char *variable, const char *value) {
  return getenv(variable) && !strcmp(getenv(variable), value);
}

static int fault(const char *prefix, const char *name) {
  char word[128];
  snprintf(word, sizeof word, " %s%s ", prefix, name);
  return strstr(getenv("TEST_DRIVER_FAULTS"), word) != NULL;
}

static int debug_key_is_zero(const char *key) { return is("NEOReadDebugKeys", "1") && is(key, "0"); }

static void enter(const char *function) {
  if (fault("crash:", function) || (visible_gpus > 1 && fault("pair-crash:", function))) raise(SIGSEGV);
  while (fault("hang:", function) || (visible_gpus > 1 && fault("pair-hang:", function))) pause();
}

static int mask_order(const void *left, const void *right) {
  const Gpu *a = left, *b = right;
  int order = (int)a->bus - (int)b->bus;
  if (a->integrated != b->integrated && !is("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1")) order = a->integrated ? 1 : -1;
  return fault("", "reversed") ? -order : order;
}

static uint32_t number(const char *text) {
  char *end;
  uint32_t value = strtoul(text, &end, 0);
  if (end == text) abort(); /* std::stoul throws */
  return value;
}

static void apply_mask(int flat) {
  const char *mask = getenv("ZE_AFFINITY_MASK");
  if (!mask || !*mask || !strcmp(mask, "default")) {
    for (unsigned g = 0; g < gpu_count; g++) gpus[g].shown_tiles = (1u << gpus[g].tiles) - 1;
    return;
  }
  for (char *entry = strtok(strdup(mask), ","); entry; entry = strtok(NULL, ",")) {
    uint32_t wanted = number(entry), at = 0;
    char *dot = strchr(entry, '.');
    for (unsigned g = 0; g < gpu_count; g++)
      for (unsigned t = 0; t < gpus[g].tiles; t++, at++)
        if (flat ? !dot && wanted == at : wanted == g && (!dot || number(dot + 1) == t)) gpus[g].shown_tiles |= 1u << t;
  }
}

static ze_result_t init(ze_init_flags_t flags) {
  if (device_count) return ZE_RESULT_SUCCESS;
  for (char *line = strtok(strdup(getenv("TEST_DRIVER_GPUS")), "\n"); line; line = strtok(NULL, "\n")) {
    Gpu *g = &gpus[gpu_count++];
    sscanf(line, "%u %u %u %u %u %u %255[^\n]", &g->bus, &g->family, &g->integrated, &g->tiles, &g->mib, &g->free_mib,
           g->name);
  }
  qsort(gpus, gpu_count, sizeof *gpus, mask_order);
  int flat = !is("ZE_FLAT_DEVICE_HIERARCHY", "COMPOSITE") &&
             (gpus[0].tiles > 1 || is("ZE_FLAT_DEVICE_HIERARCHY", "FLAT") || is("ZE_FLAT_DEVICE_HIERARCHY", "COMBINED"));
  apply_mask(flat);
  for (unsigned family = 0; family < MOST; family++) {
    unsigned before = device_count;
    for (unsigned at = 0; at < gpu_count; at++) {
      unsigned g = fault("", "reversed") ? gpu_count - 1 - at : at;
      Gpu *gpu = &gpus[g];
      if (gpu->family != family || !gpu->shown_tiles) continue;
      visible_gpus++;
      int whole = gpu->tiles == 1 || (!flat && gpu->shown_tiles == (1u << gpu->tiles) - 1);
      if (whole) devices[device_count++] = (Device){gpu, -1, gpu->tiles > 1 ? tiles[g] : NULL};
      for (unsigned t = 0; t < gpu->tiles; t++) {
        tiles[g][t] = (Device){gpu, t, NULL};
        if (!whole && gpu->shown_tiles >> t & 1) devices[device_count++] = tiles[g][t];
      }
    }
    if (device_count > before) families[family_count++] = family;
  }
  enter("zeInit");
  if (fault("", "abort")) {
    dprintf(1, "Abort was called at 20 line in file:\n./shared/source/helpers/example.cpp\n");
    abort();
  }
  return device_count ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_UNINITIALIZED;
}

static ze_result_t driver_get(uint32_t *count, ze_driver_handle_t *out) {
  for (unsigned f = 0; out && f < family_count; f++) out[f] = (ze_driver_handle_t)&families[f];
  *count = family_count;
  return ZE_RESULT_SUCCESS;
}

static ze_result_t driver_properties(ze_driver_handle_t driver, ze_driver_properties_t *out) {
  out->driverVersion = 0x01030000 + atoi(getenv("TEST_DRIVER_BUILD"));
  return ZE_RESULT_SUCCESS;
}

static ze_result_t device_get(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *out) {
  *count = 0;
  for (unsigned d = 0; d < device_count; d++) {
    if (devices[d].gpu->family != *(unsigned *)driver) continue;
    if (out) out[*count] = (ze_device_handle_t)&devices[d];
    ++*count;
  }
  return ZE_RESULT_SUCCESS;
}

static ze_result_t subdevice_get(ze_device_handle_t handle, uint32_t *count, ze_device_handle_t *out) {
  Device *device = (Device *)handle;
  *count = device->subdevices ? device->gpu->tiles : 0;
  for (unsigned t = 0; out && t < *count; t++) out[t] = (ze_device_handle_t)&device->subdevices[t];
  return ZE_RESULT_SUCCESS;
}

static ze_result_t device_properties(ze_device_handle_t handle, ze_device_properties_t *out) {
  Device *device = (Device *)handle;
  if (out->stype != ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES) return ZE_RESULT_ERROR_INVALID_ARGUMENT;
  out->type = ZE_DEVICE_TYPE_GPU;
  out->vendorId = 0x8086;
  out->flags = device->gpu->integrated ? ZE_DEVICE_PROPERTY_FLAG_INTEGRATED : 0;
  out->subdeviceId = device->tile < 0 ? 0 : device->tile;
  out->uuid = (ze_device_uuid_t){{0x86, 0x80, 0x0b, 0xe2, [8] = device->gpu->bus, [15] = device->tile + 1}};
  strcpy(out->name, device->gpu->name);
  struct { uint32_t stype; void *next; uint64_t bytes; } *usable = out->pNext;
  int unknown = fault("", "no-usable") || fault("", "terse") || (getenv("ZE_AFFINITY_MASK") && fault("masked-", "no-usable"));
  if (usable && usable->stype == 0x20041 && !unknown) usable->bytes = device->gpu->free_mib * MIB;
  return ZE_RESULT_SUCCESS;
}

static ze_result_t pci_properties(ze_device_handle_t handle, ze_pci_ext_properties_t *out) {
  Gpu *gpu = ((Device *)handle)->gpu;
  if (fault("", "terse")) return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
  out->address = (ze_pci_address_ext_t){0, gpu->bus, gpu->integrated ? 2 : 0, 0};
  out->maxSpeed = gpu->integrated ? (ze_pci_speed_ext_t){-1, -1, -1} : (ze_pci_speed_ext_t){4, 8, -1};
  return ZE_RESULT_SUCCESS;
}

static ze_result_t memory_properties(ze_device_handle_t handle, uint32_t *count, ze_device_memory_properties_t *out) {
  Device *device = (Device *)handle;
  if (fault("", "terse")) return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
  *count = device->tile < 0 ? device->gpu->tiles : 1;
  for (unsigned m = 0; out && m < *count; m++) out[m].totalSize = device->gpu->mib * MIB / device->gpu->tiles;
  return ZE_RESULT_SUCCESS;
}

static ze_result_t can_access_peer(ze_device_handle_t device, ze_device_handle_t peer, ze_bool_t *out) {
  *out = !debug_key_is_zero("ForceZeDeviceCanAccessPerReturnValue");
  return ZE_RESULT_SUCCESS;
}

static ze_result_t context_create(ze_driver_handle_t driver, const ze_context_desc_t *desc, ze_context_handle_t *out) {
  *out = (ze_context_handle_t)driver;
  return desc->stype == ZE_STRUCTURE_TYPE_CONTEXT_DESC ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

static Device *owner_of(const void *pointer) {
  for (Block *b = blocks; b < blocks + block_count; b++)
    if (b->start <= (char *)pointer && (char *)pointer < b->start + b->size) return b->owner;
  return NULL;
}

static ze_result_t allocate(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc, size_t size,
                            size_t alignment, ze_device_handle_t handle, void **out) {
  Device *device = (Device *)handle;
  enter("zeMemAllocDevice");
  if (device->gpu->family != *(unsigned *)context) return ZE_RESULT_ERROR_INVALID_ARGUMENT;
  if (size > device->gpu->free_mib * MIB || (visible_gpus > 1 && fault("", "pair-allocation")))
    return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
  int mirror = visible_gpus > 1 && fault("", "mirror") && !debug_key_is_zero("EnableDeferBacking");
  *out = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (mirror ? MAP_POPULATE : 0), -1, 0);
  device->gpu->free_mib -= size / MIB;
  blocks[block_count++] = (Block){*out, size, device};
  return ZE_RESULT_SUCCESS;
}

static ze_result_t make_resident(ze_context_handle_t context, ze_device_handle_t device, void *pointer, size_t size) {
  int on_peer = owner_of(pointer)->gpu != ((Device *)device)->gpu;
  if (on_peer && fault("", "peer-import")) return ZE_RESULT_ERROR_INVALID_ARGUMENT;
  return on_peer && fault("", "peer-residency") ? ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY : ZE_RESULT_SUCCESS;
}

static ze_result_t list_create(ze_context_handle_t context, ze_device_handle_t device,
                               const ze_command_queue_desc_t *desc, ze_command_list_handle_t *out) {
  *out = (ze_command_list_handle_t)device;
  return desc->mode == ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
}

static ze_result_t copy(ze_command_list_handle_t list, void *to, const void *from, size_t size,
                        ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits) {
  memcpy(to, from, size);
  if (owner_of(to) && owner_of(from) && owner_of(to) != owner_of(from) && fault("", "corrupt"))
    ((char *)to)[size / 2] ^= 1;
  if (owner_of(to) && owner_of(to)->gpu == &gpus[gpu_count - 1] && fault("", "corrupt-own")) *(char *)to ^= 1;
  return ZE_RESULT_SUCCESS;
}

static ze_result_t sysman_pci(zes_device_handle_t handle, zes_pci_properties_t *out) {
  Gpu *gpu = ((Device *)handle)->gpu;
  if (!(sysman_started || is("ZES_ENABLE_SYSMAN", "1")) || fault("", "terse") || fault("", "no-sysman"))
    return ZE_RESULT_ERROR_UNINITIALIZED;
  out->address = (zes_pci_address_t){0, gpu->bus, gpu->integrated ? 2 : 0, 0};
  return ZE_RESULT_SUCCESS;
}

static ze_result_t sysman_modules(zes_device_handle_t handle, uint32_t *count, zes_mem_handle_t *out) {
  *count = 1;
  if (out) *out = (zes_mem_handle_t)((Device *)handle)->gpu;
  return ZE_RESULT_SUCCESS;
}

static ze_result_t sysman_state(zes_mem_handle_t handle, zes_mem_state_t *out) {
  out->size = ((Gpu *)handle)->mib * MIB;
  out->free = ((Gpu *)handle)->free_mib * MIB;
  return ZE_RESULT_SUCCESS;
}

#define TABLE(getter, type, ...) \
  ze_result_t getter(ze_api_version_t version, type *table) { *table = (type){__VA_ARGS__}; return ZE_RESULT_SUCCESS; }

TABLE(zeGetGlobalProcAddrTable, ze_global_dditable_t, .pfnInit = init)
TABLE(zeGetDriverProcAddrTable, ze_driver_dditable_t, .pfnGet = driver_get, .pfnGetProperties = driver_properties)
TABLE(zeGetDeviceProcAddrTable, ze_device_dditable_t, .pfnGet = device_get, .pfnGetSubDevices = subdevice_get,
      .pfnGetProperties = device_properties, .pfnGetMemoryProperties = memory_properties,
      .pfnCanAccessPeer = can_access_peer, .pfnPciGetPropertiesExt = pci_properties)
TABLE(zeGetContextProcAddrTable, ze_context_dditable_t, .pfnCreate = context_create,
      .pfnMakeMemoryResident = make_resident)
TABLE(zeGetMemProcAddrTable, ze_mem_dditable_t, .pfnAllocDevice = allocate)
TABLE(zeGetCommandListProcAddrTable, ze_command_list_dditable_t, .pfnCreateImmediate = list_create,
      .pfnAppendMemoryCopy = copy)
TABLE(zesGetMemoryProcAddrTable, zes_memory_dditable_t, .pfnGetState = sysman_state)

/* Sysman's own start, which came with API 1.5. Debian 12's headers are older, so these slots go by number. */
static ze_result_t sysman_init(uint32_t flags) {
  sysman_started = 1;
  return is("ZES_ENABLE_SYSMAN", "1") ? ZE_RESULT_ERROR_UNINITIALIZED : init(0);
}

ze_result_t sysman_global_table(ze_api_version_t version, void **table) __asm__("zesGetGlobalProcAddrTable");
ze_result_t sysman_global_table(ze_api_version_t version, void **table) {
  table[0] = sysman_init;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zesGetDriverProcAddrTable(ze_api_version_t version, zes_driver_dditable_t *table) {
  if (version >= ZE_MAKE_VERSION(1, 5)) ((void **)table)[2] = driver_get;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zesGetDeviceProcAddrTable(ze_api_version_t version, zes_device_dditable_t *table) {
  *table = (zes_device_dditable_t){.pfnPciGetProperties = sysman_pci, .pfnEnumMemoryModules = sysman_modules};
  if (version >= ZE_MAKE_VERSION(1, 5)) ((void **)table)[29] = device_get;
  return ZE_RESULT_SUCCESS;
}
