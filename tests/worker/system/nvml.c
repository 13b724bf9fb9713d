// Stands in for libnvidia-ml.so.1, below the real bindings. NVML's order is not CUDA's: its first card is "bbbb".
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, WRONG_VERSION = 25 };

typedef struct { const char *uuid; int percent; unsigned long long used; int milliwatts; } Card;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;

static Card cards[] = {
    {"GPU-bbbb", 97, 60000000000, 350500},
    {"GPU-aaaa", 0, 1000000, -1},
    {"MIG-cccc", -1, 5000000000, -1},
};

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char *uuid, Card **card) {
    for (*card = cards; *card < cards + 3; ++*card)
        if (!strcmp(uuid, (*card)->uuid)) return SUCCESS;
    return NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(Card *card, Utilization *found) {
    found->gpu = card->percent;
    return card->percent < 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Card *card, Memory *found) {
    found->used = card->used;
    return found->version == (sizeof(Memory) | 2 << 24) ? SUCCESS : WRONG_VERSION;
}

int nvmlDeviceGetPowerUsage(Card *card, unsigned *found) {
    *found = card->milliwatts;
    return card->milliwatts < 0 ? NOT_SUPPORTED : SUCCESS;
}
