"""Where a stack listens."""

from ipaddress import ip_address

import psutil


def listening_beyond_loopback(server):
    def is_loopback(text):
        address = ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    addresses = [
        connection.laddr
        for process in server.processes()
        for connection in process.net_connections()
        if connection.status in (psutil.CONN_LISTEN, psutil.CONN_NONE) and connection.laddr
    ]
    assert len(addresses) >= 3  # the router and the workers, at least
    return [address for address in addresses if not is_loopback(address.ip)]
