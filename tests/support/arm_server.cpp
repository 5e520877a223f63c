// Runs the native core's kernels for arm_core.py, which describes the messages.
#include <dlfcn.h>
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <vector>

extern "C" void GOMP_parallel(void (*)(void*), void*, unsigned, unsigned);

static void receive(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) exit(0);
}

static int64_t next_number() {
  int64_t number;
  receive(&number, sizeof number);
  return number;
}

// Arguments: the library, the name of its replay function, and features to ask it about.
int main(int count, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
  void* const openmp[] = {(void*)GOMP_parallel, (void*)omp_get_thread_num};
  ((void (*)(void* const*))dlsym(library, "riffle8_use_openmp"))(openmp);
  const auto replay = *(int32_t(**)(void*, int64_t, int32_t))dlsym(library, arguments[2]);
  const auto supports = (int32_t(*)(const char*))dlsym(library, "riffle8_supports");
  for (int i = 3; i < count; ++i) printf("%s ", supports(arguments[i]) ? arguments[i] : "");
  printf("\n");

  for (;;) {
    fflush(stdout);
    char kernel[64];
    receive(kernel, sizeof kernel);
    const int64_t threads = next_number();
    std::vector<char*> regions(next_number());
    std::vector<int64_t> sizes;
    for (char*& region : regions) {
      sizes.push_back(next_number());
      if (posix_memalign((void**)&region, 64, sizes.back())) return 1;
      receive(region, sizes.back());
    }
    for (int64_t links = next_number(); links; --links) {
      int64_t link[4];
      receive(link, sizeof link);
      *(char**)(regions[link[0]] + link[1]) = regions[link[2]] + link[3];
    }
    *(void**)regions[0] = *(void**)dlsym(library, kernel);
    const int64_t status = replay(regions[0], 1, threads);
    fwrite(&status, sizeof status, 1, stdout);
    for (size_t i = 0; i < regions.size(); ++i) fwrite(regions[i], 1, sizes[i], stdout), free(regions[i]);
  }
}
