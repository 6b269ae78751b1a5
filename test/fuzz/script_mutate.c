/* Changes scripts step by step. Left to itself, libFuzzer would mostly break their framing. */
#include "script.h"

typedef struct {
    step_t head;
    uint8_t bytes[UINT8_MAX];
} whole_step_t;

typedef struct {
    uint8_t variant;
    size_t count;
    whole_step_t steps[MAX_STEPS];
} script_t;

static void script_parse(script_t *script, input_t input)
{
    script->variant = take_number(&input, 1);
    for (script->count = 0; script->count < MAX_STEPS && input.length >= sizeof(step_t);) {
        whole_step_t *step = memset(&script->steps[script->count++], 0, sizeof(*step));
        memcpy(&step->head, take(&input, sizeof(step_t)).bytes, sizeof(step_t));
        input_t bytes = take(&input, step->head.length);
        memcpy(step->bytes, bytes.bytes, step->head.length = bytes.length);
    }
}

static size_t script_write(const script_t *script, uint8_t *bytes, size_t max)
{
    size_t length = 1;

    bytes[0] = script->variant;
    for (const whole_step_t *step = script->steps; step < script->steps + script->count; step++) {
        size_t size = sizeof(step_t) + step->head.length;
        if (length + size <= max) {
            memcpy(bytes + length, step, size);
            length += size;
        }
    }
    return length;
}

static void script_insert(script_t *script, size_t index, whole_step_t step)
{
    if (script->count < MAX_STEPS) {
        memmove(&script->steps[index + 1], &script->steps[index],
                (script->count++ - index) * sizeof(step));
        script->steps[index] = step;
    }
}

static void change_word(whole_step_t *step, unsigned *seed)
{
    uint8_t *place = step->bytes + (rand_r(seed) % (step->head.length | 1) & ~7);
    uint64_t word = 0, small = rand_r(seed) % 12;
    const size_t size = ucs_min(sizeof(word), (size_t)(step->bytes + UINT8_MAX - place));

    memcpy(&word, place, size);
    const uint64_t choices[] = {ID(small),
                                ID(small),
                                small,
                                -small,
                                word + small,
                                word - small,
                                UCS_BIT(rand_r(seed) % 64) - small % 2};
    memcpy(place, &choices[rand_r(seed) % ucs_array_size(choices)], size);
}

static whole_step_t random_post(unsigned *seed)
{
    return (whole_step_t){{STEP_POST, rand_r(seed), 2, rand_r(seed) % UCS_BIT(rand_r(seed) % 17)},
                          {rand_r(seed), rand_r(seed) % 32}};
}

size_t script_mutate(uint8_t *bytes, size_t length, size_t max, unsigned seed)
{
    static script_t script;

    script_parse(&script, (input_t){bytes, length});
    const size_t index = rand_r(&seed) % ucs_max(script.count, 1UL);
    const size_t gap = rand_r(&seed) % (script.count + 1);
    whole_step_t *step = &script.steps[index];

    switch (script.count > 0 ? rand_r(&seed) % 10 : 0) {
    case 0:
        return LLVMFuzzerMutate(bytes, length, max);
    case 1:
        script.variant = rand_r(&seed);
        break;
    case 2:
        memmove(step, step + 1, (--script.count - index) * sizeof(*step));
        break;
    case 3:
        script_insert(&script, gap, *step);
        break;
    case 4:
    case 5:
        script_insert(&script, gap, random_post(&seed));
        break;
    case 6:
        ((uint8_t *)&step->head)[rand_r(&seed) % sizeof(step_t)] ^= UCS_BIT(rand_r(&seed) % 8);
        break;
    case 7:
        LLVMFuzzerMutate(step->bytes, step->head.length, ucs_max(step->head.length, 1));
        break;
    default:
        change_word(step, &seed);
    }
    return script_write(&script, bytes, max);
}

/* Weaves two conversations into one, and keeps the order of each. */
size_t script_cross(input_t first, input_t second, uint8_t *bytes, size_t max, unsigned seed)
{
    static script_t script, other;

    script_parse(&script, first);
    script_parse(&other, second);
    for (size_t i = 0, gap = rand_r(&seed) % (script.count + 1); i < other.count; i++) {
        script_insert(&script, gap, other.steps[i]);
        gap += 1 + rand_r(&seed) % 2;
        gap = ucs_min(gap, script.count);
    }
    return script_write(&script, bytes, max);
}
