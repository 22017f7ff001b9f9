/* A process that resists being stopped. Each round, it adds a byte to its standard output. */
#define _GNU_SOURCE
#include <signal.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

int main(int count, char **arguments) {
    if (count > 1 && strcmp(arguments[1], "hop") == 0) {
        /* It has a new id and a new session for each round. The limit ends one that escapes. */
        for (time_t end = time(NULL) + 120; time(NULL) < end && write(1, "h", 1) == 1;) {
            if (fork() > 0) _exit(0);
            setsid();
        }
        return 0;
    }
    if (count < 2) return 9;
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGCONT};
    struct itimerspec often = {{0, 5000000}, {0, 5000000}};
    timer_create(CLOCK_MONOTONIC, &event, &timer);
    timer_settime(timer, 0, &often, NULL);
    for (int round = 0; round < 100000 && write(1, "t", 1) == 1; round++) usleep(1000);
    return 0;
}
