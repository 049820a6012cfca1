/* Plays a busy host: gloo's worker threads lose their core just after they wake whoever waits for them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

int delays;

int pthread_cond_broadcast(pthread_cond_t *condition) {
    static int (*real)(pthread_cond_t *);
    char name[17] = "";
    /* On x86-64, dlsym before glibc 2.36 gives an older function of this name. */
    if (!real) real = dlvsym(RTLD_NEXT, "pthread_cond_broadcast", "GLIBC_2.3.2");
    if (!real) real = dlsym(RTLD_NEXT, "pthread_cond_broadcast");
    int result = real(condition);
    prctl(PR_GET_NAME, name);
    /* By exclusion, as torch 2.9 gives the workers no name. */
    if (gettid() != getpid() && strcmp(name, "gloo_tcp_loop")) {
        delays++;
        usleep(250000);
    }
    return result;
}
