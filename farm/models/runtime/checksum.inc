/* The checksum of the weights, as farm/models/weights.py has it. The sums of a file's parts add up to the whole's. */
static uint64_t checksum(const char *part, uint64_t bytes, uint64_t offset) {
    const uint64_t odd = 0x9e3779b97f4a7c15;
    uint64_t sum = 0, word;
    for (uint64_t at = 0; at + sizeof word <= bytes; at += sizeof word) {
        __builtin_memcpy(&word, part + at, sizeof word);
        word = (word ^ word >> 32 ^ (offset + at)) * odd;
        sum += (word ^ word >> 29) * odd;
    }
    return sum;
}
