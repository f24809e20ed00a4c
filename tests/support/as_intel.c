// Preloaded, this has ONNX Runtime tell its plugins that the CPU is Intel's, so that OpenVINO's lists a device.
// One answer of the runtime's C API changes. All other code is stock, and runs on the real CPU.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// OrtApi is a table of functions that only ever grows at its end. Version 22 added HardwareDevice_VendorId.
enum { API_VERSION = 22, VENDOR_ID_ENTRY = 308, AMD = 0x1022, INTEL = 0x8086 };
typedef struct { void **(*get_api)(uint32_t); } ApiBase;

static void *(*create_factories)(const char *, ApiBase *, void *, void *, size_t, size_t *);
static uint32_t (*real_vendor_id)(const void *);

static uint32_t vendor_id(const void *device) {
  uint32_t real = real_vendor_id(device);
  return real == AMD ? INTEL : real;
}

static void *create(const char *name, ApiBase *base, void *logger, void *factories, size_t room, size_t *count) {
  void **entry = base->get_api(API_VERSION) + VENDOR_ID_ENTRY;
  if (*entry != vendor_id) {
    if (mprotect((void *)((uintptr_t)entry & -getpagesize()), 1, PROT_READ | PROT_WRITE)) abort();
    real_vendor_id = *entry;
    *entry = vendor_id;
  }
  return create_factories(name, base, logger, factories, room, count);
}

// The runtime looks up a plugin's entry point just before it calls it.
void *dlsym(void *library, const char *name) {
  void *(*real_dlsym)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
  if (strcmp(name, "CreateEpFactories")) return real_dlsym(library, name);
  create_factories = real_dlsym(library, name);
  return create_factories ? create : NULL;
}

// As under an emulator, the programs that the process starts see the machine as it is.
__attribute__((constructor)) static void start(void) { unsetenv("LD_PRELOAD"); }
