// Preloaded, this has a process take its CPU for an Intel Haswell, on which OpenVINO's plugin lists a device.
// Linux makes the CPUID instruction fault, and the handler answers it. All other code runs unchanged, at full speed.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { LAST_LEAF = 0xd, HASWELL = 0x306c3, INTEL_CACHES = 4, EXTENDED_FEATURES = 7 };
static const unsigned AMD_CACHES = 0x8000001d;  // in the same layout as Intel's
static int (*real_sigaction)(int, const struct sigaction *, struct sigaction *);

static void answer(int number, siginfo_t *cause, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const unsigned char *instruction = (const unsigned char *)registers[REG_RIP];
  if (cause->si_code != SI_KERNEL || instruction[0] != 0x0f || instruction[1] != 0xa2) {  // a real crash
    signal(number, SIG_DFL);
    raise(number);
    return;
  }
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
  __cpuid_count(leaf == INTEL_CACHES ? AMD_CACHES : leaf, subleaf, a, b, c, d);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
  if (leaf == 0) {
    a = LAST_LEAF, b = signature_INTEL_ebx, c = signature_INTEL_ecx, d = signature_INTEL_edx;
  } else if (leaf == 1) {
    a = HASWELL;
  } else if (leaf == EXTENDED_FEATURES) {
    b = subleaf ? 0 : b & (bit_FSGSBASE | bit_BMI | bit_AVX2 | bit_BMI2);
    a = c = d = 0;
  }
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

// Python's faulthandler would take each CPUID for a crash.
int sigaction(int number, const struct sigaction *action, struct sigaction *previous) {
  if (!real_sigaction) real_sigaction = dlsym(RTLD_NEXT, "sigaction");
  return real_sigaction(number, number == SIGSEGV ? NULL : action, previous);
}

__attribute__((constructor)) static void start(void) {
  struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
  unsetenv("LD_PRELOAD");  // as under qemu, the programs that it starts see the real CPU
  real_sigaction = dlsym(RTLD_NEXT, "sigaction");
  if (real_sigaction(SIGSEGV, &action, NULL) || syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) abort();
}
