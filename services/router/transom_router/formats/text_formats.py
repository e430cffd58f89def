"""Formats as patterns: JSON Schema's, and those that Pydantic and Zod name without giving a pattern."""

_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_LEAP_YEAR = rf"(\d\d{_FOURS}|{_FOURS}00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z\d]([A-Za-z\d-]{0,61}[A-Za-z\d])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_DOMAIN = r"([A-Za-z\d]+(-+[A-Za-z\d]+)*\.)+[A-Za-z]{2,}"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9A-Fa-f]"
_IN_URI = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"


def _groups(least: int, most: int) -> str:
    """Of an IPv6 address."""
    some = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}"
    return some if least else f"({some})?" if most else ""


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8))])
_IPV4_RANGE, _IPV6_RANGE = rf"{_IPV4}(/([12]?\d|3[0-2]))?", rf"({_IPV6})(/([1-9]?\d|1[01]\d|12[0-8]))?"
_PORT = r"([1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
# URL parsers take a name whose last label is a number for an address.
_SERVER = rf"([\w.~%:-]+@)?(([\w-]+\.)*[A-Za-z][\w-]*|{_IPV4}|\[({_IPV6})\])(:{_PORT})?"
_PLACE = rf"([/?]{_IN_URI}*)?(#{_IN_URI}*)?"

WEB_ADDRESS = f"https?://{_SERVER}{_PLACE}"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"([\w'+-]+\.)*[\w'+-]*[\w+-]@{_DOMAIN}",
    "hostname": _HOST,
    "uri": rf"[A-Za-z][A-Za-z\d+.-]*:(//{_SERVER}|///\w{_IN_URI}*|[\w+]{_IN_URI}*){_PLACE}",
    "multi-host-uri": rf"[A-Za-z][A-Za-z\d+.-]*://{_SERVER}(,{_SERVER})*{_PLACE}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("ipv4interface", "ipv4network"), _IPV4_RANGE),
    **dict.fromkeys(("ipv6interface", "ipv6network"), _IPV6_RANGE),
    **dict.fromkeys(("ipvanyinterface", "ipvanynetwork"), f"{_IPV4_RANGE}|{_IPV6_RANGE}"),
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64(r"[A-Za-z\d+/]"),
    "base64url": _base64(r"[\w-]"),
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
}
