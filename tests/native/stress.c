/* Threads stand in for workers, since ThreadSanitizer sees only one process. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "group.h"

enum { MEMBERS = 3, TURNS = 2000, LENGTH = 777 };

static void *segment;
static float slots[MEMBERS][LENGTH];
static _Atomic int wrong;

static bool always(group *self) { return self != NULL; }

static void *member(void *argument) {
    uint32_t rank = (uint32_t)(uintptr_t)argument;
    group self;
    group_init(&self, segment, rank, MEMBERS, rank * 20000); /* One never spins. */
    self.keep_waiting = always;
    self.barrier.target = UINT32_MAX - 100;
    const char *sources[] = {(char *)slots[0], (char *)slots[1], (char *)slots[2]};
    reduction job = {
        .type = FLOAT32,
        .sources = sources,
        .merges = (const uint8_t[]){0, 1, 1},
        .source_count = MEMBERS,
        .targets = (char *const *)sources,
        .target_count = MEMBERS,
        .scale = 2,
    };
    for (uint32_t turn = 0; turn < TURNS; turn++) {
        for (int i = 0; i < LENGTH; i++) slots[rank][i] = (float)(turn + rank + i);
        group_outbox(&self)->value = turn + rank;
        group_meet(&self);
        for (uint32_t other = 0; other < MEMBERS; other++) wrong += group_inbox(&self, other)->value != turn + other;
        size_t start, stop;
        group_slice(&self, sizeof slots[0], &start, &stop);
        combine(&job, start, stop);
        group_meet(&self);
        for (int i = 0; i < LENGTH; i++)
            if (slots[rank][i] != (float)(6 * (turn + i + 1))) wrong++;
    }
    return NULL;
}

int main(void) {
    combine_select(false);
    segment = memset(aligned_alloc(128, group_bytes(MEMBERS)), 0, group_bytes(MEMBERS));
    ((barrier_state *)segment)->arrivals = UINT32_MAX - 100; /* So that the count wraps early on. */
    pthread_t threads[MEMBERS];
    for (uintptr_t rank = 0; rank < MEMBERS; rank++) pthread_create(&threads[rank], NULL, member, (void *)rank);
    for (int rank = 0; rank < MEMBERS; rank++) pthread_join(threads[rank], NULL);
    printf("%d wrong values\n", wrong);
    return wrong != 0;
}
