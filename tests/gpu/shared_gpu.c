/* The C example, for two processes on one GPU. NCCL must take them for different hosts. */
#define main example_main
#include "../../examples/pjrt_transfer.c"
#undef main

#include <pthread.h>

static void become_another_host(void) { setenv("NCCL_HOSTID", "jax-xhost-test-child", 1); }

int main(int argc, char** argv) {
  pthread_atfork(NULL, NULL, become_another_host);
  return example_main(argc, argv);
}
