#include "group.h"

#define LOOK_EVERY_NS 50000000

size_t group_bytes(uint32_t members) { return sizeof(barrier_state) + 2 * (size_t)members * sizeof(mailbox); }

void group_init(group *self, void *segment, uint32_t rank, uint32_t members, int64_t spin_ns) {
    self->barrier = (barrier){.state = segment, .members = members, .spin_ns = spin_ns};
    self->rank = rank;
    self->rounds = 0;
    self->mailboxes = (mailbox *)((char *)segment + sizeof(barrier_state));
}

mailbox *group_outbox(group *self) { return &self->mailboxes[2 * self->rank + (self->rounds + 1) % 2]; }

const mailbox *group_inbox(const group *self, uint32_t rank) { return &self->mailboxes[2 * rank + self->rounds % 2]; }

bool group_meet(group *self) {
    self->rounds++;
    barrier_arrive(&self->barrier);
    if (barrier_spin(&self->barrier)) return true;
    while (!barrier_sleep(&self->barrier, LOOK_EVERY_NS))
        if (!self->keep_waiting(self)) return false;
    return true;
}

void group_slice(const group *self, size_t bytes, size_t *start, size_t *stop) {
    size_t lines = (bytes + 127) / 128, members = self->barrier.members;
    size_t from = lines * self->rank / members * 128, to = lines * (self->rank + 1) / members * 128;
    *start = from < bytes ? from : bytes;
    *stop = to < bytes ? to : bytes;
}
