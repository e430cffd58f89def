/* Preloaded into a worker on loopback: a socket that asks for every address gets loopback. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

const int transom_binds_to_loopback = 1;

int bind(int fd, const struct sockaddr *address, socklen_t length) {
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    if (address && length >= sizeof v4 && address->sa_family == AF_INET) {
        v4 = *(const struct sockaddr_in *)address;
        if (v4.sin_addr.s_addr == htonl(INADDR_ANY)) v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return syscall(SYS_bind, fd, &v4, sizeof v4);
    }
    if (address && length >= sizeof v6 && address->sa_family == AF_INET6) {
        int only_v6 = 1;
        socklen_t size = sizeof only_v6;
        getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &only_v6, &size);
        /* Peers are told 127.0.0.1, so a socket that takes both families must answer there. */
        const struct in6_addr mapped = {.s6_addr = {[10] = 0xff, 0xff, 127, 0, 0, 1}};
        v6 = *(const struct sockaddr_in6 *)address;
        if (IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr)) v6.sin6_addr = only_v6 ? in6addr_loopback : mapped;
        return syscall(SYS_bind, fd, &v6, sizeof v6);
    }
    return syscall(SYS_bind, fd, address, length);
}
