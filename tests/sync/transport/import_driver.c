/* A Level Zero driver with Intel's host-pointer extension and nothing else. It prints each import and release.
 * TEST_IMPORT is "works", "refuses" or "absent". */
#include <level_zero/ze_ddi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char own_handle;

static int is(const char *mode) { return !strcmp(getenv("TEST_IMPORT"), mode); }

static ze_result_t init(ze_init_flags_t flags) { return ZE_RESULT_SUCCESS; }

static ze_result_t get(uint32_t *count, ze_driver_handle_t *drivers) {
  if (drivers && *count) drivers[0] = (ze_driver_handle_t)&own_handle;
  *count = 1;
  return ZE_RESULT_SUCCESS;
}

static ze_result_t import(ze_driver_handle_t driver, void *pointer, size_t size) {
  if (driver != (ze_driver_handle_t)&own_handle) return ZE_RESULT_ERROR_INVALID_NULL_HANDLE;
  if (is("refuses")) return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
  dprintf(1, "import %zu %zu\n", (size_t)pointer, size);
  return ZE_RESULT_SUCCESS;
}

static ze_result_t release(ze_driver_handle_t driver, void *pointer) {
  if (driver != (ze_driver_handle_t)&own_handle) return ZE_RESULT_ERROR_INVALID_NULL_HANDLE;
  dprintf(1, "release %zu\n", (size_t)pointer);
  return ZE_RESULT_SUCCESS;
}

static ze_result_t lookup(ze_driver_handle_t driver, const char *name, void **function) {
  *function = is("absent")                                       ? NULL
              : !strcmp(name, "zexDriverImportExternalPointer")  ? (void *)import
              : !strcmp(name, "zexDriverReleaseImportedPointer") ? (void *)release
                                                                 : NULL;
  return *function ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_INVALID_ARGUMENT;
}

ze_result_t zeGetGlobalProcAddrTable(ze_api_version_t version, ze_global_dditable_t *table) {
  *table = (ze_global_dditable_t){.pfnInit = init};
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeGetDriverProcAddrTable(ze_api_version_t version, ze_driver_dditable_t *table) {
  *table = (ze_driver_dditable_t){.pfnGet = get, .pfnGetExtensionFunctionAddress = lookup};
  return ZE_RESULT_SUCCESS;
}
