// Functions that do to a caller the worst that a driver may.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

int mix(long a, long b, long c) { return (a >> 32) - 10 * (b >> 32) - 100 * (c >> 32); }

// on_thread_stack also needs the stack to be aligned, and far deeper than a goroutine's.
int on_thread_stack(void) {
	volatile char deep[256 << 10];
	for (size_t i = 0; i < sizeof deep; i += 512)
		deep[i] = 1;
	pthread_attr_t attr;
	void *low;
	size_t size;
	if (pthread_getattr_np(pthread_self(), &attr))
		return 0;
	pthread_attr_getstack(&attr, &low, &size);
	pthread_attr_destroy(&attr);
	return (uintptr_t)deep - (uintptr_t)low < size && (uintptr_t)__builtin_frame_address(0) % 16 == 0;
}

int on_new_thread(void *(*f)(void *)) {
	pthread_t thread;
	return pthread_create(&thread, NULL, f, NULL) || pthread_join(thread, NULL);
}

static pthread_spinlock_t lock;

__attribute__((constructor)) static void init(void) { pthread_spin_init(&lock, PTHREAD_PROCESS_PRIVATE); }

// count takes the runtime's signals and enters the vDSO while it holds a spin lock.
int count(long *counter) {
	struct timespec now;
	pthread_spin_lock(&lock);
	long before = *counter;
	if (before % 16 == 0)
		raise(before % 32 ? SIGURG : SIGPROF);
	clock_gettime(CLOCK_MONOTONIC, &now);
	*counter = before + 1;
	pthread_spin_unlock(&lock);
	return -7;
}

int fault(volatile int *nowhere) { return *nowhere; }
