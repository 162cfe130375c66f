---
argument_specs:
  main:
    short_description: Install Plait, enrol each host as a site, and keep its routes and tags as the inventory has them
    options:
      plait_authority:
        description: The inventory's name for the host that is the network's authority.
        required: true
      plait_name:
        description: The site's name.
      plait_package:
        description: The .deb, on the control machine. Leave it empty if Plait is installed in another way.
      plait_endpoint:
        description: HOST:PORT at which others reach this site. The authority and hubs need it. Read at enrolment only.
      plait_address:
        description: The address in the tunnel; ADDRESS/LENGTH on the authority. Read at enrolment only.
      plait_hub:
        description: Whether this member is a further hub.
        type: bool
      plait_preference:
        description: Among members with the same route, the lowest that is up serves it.
        type: int
      plait_routes:
        description: All the networks behind the site, each NET or NET=REAL. If it is null, they are left as they are.
        type: list
        elements: str
      plait_tags:
        description: All the site's tags. If it is null, they are left as they are.
        type: list
        elements: str
      plait_settings:
        description: Keys of [site]. One that is not given is left as it is.
        type: dict
        options:
          metrics:
            description: An address for /metrics and /healthz. A change restarts the site.
          transit:
            description: Carry traffic between members.
            type: bool
          mesh:
            description: Link members directly.
            type: bool
      plait_replace:
        description: Admit this host though the authority has revoked or removed the site, or knows another gateway for it.
        type: bool
      plait_wait:
        description: How long a member may take to link with the authority.
