"""Filters over routes, each of which is NET or NET=REAL."""

from collections.abc import Callable, Iterable, Mapping
from ipaddress import ip_network


class FilterModule:
    def filters(self) -> dict[str, Callable[..., list[str]]]:
        return {"plait_canonical": canonical, "plait_site_routes": site_routes, "plait_overlapping": overlapping}


def canonical(routes: Iterable[str]) -> list[str]:
    """One spelling for each, or else a route that is spelt another way would be removed and added at every run."""
    if isinstance(routes, str):
        raise ValueError(f"plait_routes must be a list, such as [{routes}]")
    return ["=".join(str(ip_network(side.strip())) for side in str(route).split("=", 1)) for route in routes]


def site_routes(site: Mapping[str, list[str]]) -> list[str]:
    """The routes of an entry in `plait sites --json`, which lists the mappings apart."""
    mappings = {mapping.partition("=")[0]: mapping for mapping in site.get("mappings", [])}
    return canonical(mappings.get(route, route) for route in site.get("routes", []))


def overlapping(routes: Iterable[str], others: Iterable[str]) -> list[str]:
    """Those of the routes that share an address with one of the others, as the rest of the network sees them."""
    networks = [ip_network(other.partition("=")[0]) for other in others]
    return [route for route in routes if any(ip_network(route.partition("=")[0]).overlaps(n) for n in networks)]
