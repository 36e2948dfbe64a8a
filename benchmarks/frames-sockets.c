// The kernel's own ways of moving 64-byte frames, for benchmarks/frames to compare with.
//
//   frames-sockets udp|packet sink|echo IFACE        until SIGINT
//   frames-sockets udp|packet send|ping IFACE COUNT
//
// UDP uses connected sockets with sendmmsg and recvmmsg. AF_PACKET uses TPACKET_V2 rings and skips
// the queueing discipline; V3 is no faster and holds frames back for a millisecond. All roles spin.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>

enum { FRAME = 64, PAYLOAD = FRAME - 42, BATCH = 32, SLOTS = 512, SLOT_BYTES = 256, TYPE = 0x88b5 };

static volatile sig_atomic_t stopped;
static int fd;
static bool udp;
static struct mmsghdr messages[BATCH];
static char *rings;
static unsigned next_in, next_out;

static void stop(int signal) { stopped = signal; }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void must(long result, const char *what) {
    if (result < 0) err(1, "%s", what);
}

static void open_udp(bool server) {
    static char payloads[BATCH][PAYLOAD];
    static struct iovec pieces[BATCH];
    struct sockaddr_in ends[2] = {
        {.sin_family = AF_INET, .sin_port = htons(9000), .sin_addr = {inet_addr("192.0.2.2")}},
        {.sin_family = AF_INET, .sin_port = htons(9000), .sin_addr = {inet_addr("192.0.2.1")}}};
    must(fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0), "socket");
    must(setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &(int){1 << 20}, sizeof(int)), "SO_RCVBUF");
    must(bind(fd, (void *)&ends[server], sizeof *ends), "bind");
    must(connect(fd, (void *)&ends[!server], sizeof *ends), "connect");
    for (int i = 0; i < BATCH; i++) {
        pieces[i] = (struct iovec){payloads[i], PAYLOAD};
        messages[i].msg_hdr = (struct msghdr){.msg_iov = &pieces[i], .msg_iovlen = 1};
    }
}

static void open_packet(const char *interface) {
    struct tpacket_req ring = {SLOTS * SLOT_BYTES, 1, SLOT_BYTES, SLOTS};
    struct sockaddr_ll address = {
        .sll_family = AF_PACKET, .sll_protocol = htons(TYPE), .sll_ifindex = if_nametoindex(interface)};
    must(fd = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, 0), "socket");
    must(setsockopt(fd, SOL_PACKET, PACKET_VERSION, &(int){TPACKET_V2}, sizeof(int)), "version");
    must(setsockopt(fd, SOL_PACKET, PACKET_QDISC_BYPASS, &(int){1}, sizeof(int)), "bypass");
    must(setsockopt(fd, SOL_PACKET, PACKET_RX_RING, &ring, sizeof ring), "receive ring");
    must(setsockopt(fd, SOL_PACKET, PACKET_TX_RING, &ring, sizeof ring), "transmit ring");
    rings = mmap(NULL, 2 * SLOTS * SLOT_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (rings == MAP_FAILED) err(1, "mmap");
    must(bind(fd, (void *)&address, sizeof address), "bind");
}

static struct tpacket2_hdr *slot(int ring, unsigned index) {
    return (void *)(rings + (ring * SLOTS + index % SLOTS) * SLOT_BYTES);
}

// Returns how many frames had arrived, up to `limit`.
static int take(int limit) {
    int count = 0;
    if (udp) {
        count = limit == 1 ? recv(fd, messages->msg_hdr.msg_iov->iov_base, PAYLOAD, 0) > 0
                           : recvmmsg(fd, messages, limit, 0, NULL);
        return count < 0 ? 0 : count;
    }
    for (; count < limit; count++, next_in++) {
        __u32 *status = &slot(0, next_in)->tp_status;
        if (!(__atomic_load_n(status, __ATOMIC_ACQUIRE) & TP_STATUS_USER)) break;
        __atomic_store_n(status, TP_STATUS_KERNEL, __ATOMIC_RELEASE);
    }
    return count;
}

static void give(int count) {
    static const unsigned char frame[FRAME] = {
        2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, TYPE >> 8, TYPE & 0xff};
    if (udp) {
        must(sendmmsg(fd, messages, count, 0), "sendmmsg");
        return;
    }
    for (; count > 0; count--, next_out++) {
        struct tpacket2_hdr *header = slot(1, next_out);
        while (__atomic_load_n(&header->tp_status, __ATOMIC_ACQUIRE) != TP_STATUS_AVAILABLE)
            send(fd, NULL, 0, MSG_DONTWAIT);
        memcpy((char *)header + TPACKET_ALIGN(sizeof *header), frame, FRAME);
        header->tp_len = FRAME;
        __atomic_store_n(&header->tp_status, TP_STATUS_SEND_REQUEST, __ATOMIC_RELEASE);
    }
    if (send(fd, NULL, 0, MSG_DONTWAIT) < 0 && errno != EAGAIN && errno != ENOBUFS) err(1, "send");
}

static void serve(bool echo) {
    double first = 0, last = 0;
    long frames = 0;
    fputs("listening\n", stderr);
    while (!stopped) {
        int count = take(echo ? 1 : BATCH);
        if (!count) continue;
        if (echo) give(count);
        last = now();
        if (first) frames += count;
        else first = last;
    }
    printf("{\"frames_per_second\": %.0f}\n", frames ? frames / (last - first) : 0);
}

static int by_value(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void ping(long count) {
    double *times = calloc(count, sizeof *times);
    if (!times) err(1, "calloc");
    for (long i = 0; i < count; i++) {
        double start = now();
        give(1);
        while (!take(1))
            if (now() - start > 1) errx(1, "no answer");
        times[i] = now() - start;
    }
    qsort(times, count, sizeof *times, by_value);
    printf("{\"round_trip_us\": {\"median\": %.3f}}\n", times[count / 2] * 1e6);
}

int main(int argc, char **argv) {
    if (argc < 4) errx(2, "see the top of frames-sockets.c");
    udp = !strcmp(argv[1], "udp");
    signal(SIGINT, stop);
    if (udp) open_udp(argc == 4);
    else open_packet(argv[3]);
    if (argc == 4) serve(!strcmp(argv[2], "echo"));
    else if (!strcmp(argv[2], "ping")) ping(atol(argv[4]));
    else for (long left = atol(argv[4]); left > 0; left -= BATCH) give(BATCH);
}
