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
    if (!real) real = dlsym(RTLD_NEXT, "pthread_cond_broadcast");
    int result = real(condition);
    prctl(PR_GET_NAME, name);
    if (!strcmp(name, "pt_gloo_runloop")) {
        delays++;
        usleep(100000);
    }
    return result;
}
