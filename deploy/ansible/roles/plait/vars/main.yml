---
plait_file: /etc/plait/plait.toml
plait_identity: /var/lib/plait/pki/site.json
plait_is_authority: "{{ inventory_hostname == plait_authority }}"
plait_forwards: >-
  {{ plait_routes | default([], true) | length > 0 or plait_hub | bool or plait_settings.transit | default(false) | bool }}

# What the authority knows. In check mode there may be no authority yet.
plait_sites: "{{ (plait_listing.stdout | default('{}') | from_json).sites | default([]) }}"
plait_site: "{{ plait_sites | selectattr('name', '==', plait_name) | first | default({}) }}"
plait_state: "{{ plait_site.state | default('unknown') | replace('invitation_expired', 'invited') }}"

# A site that lost its keys or can no longer renew them, or that somebody shut out.
plait_estranged: >-
  {{ not plait_is_authority and (plait_state in ['revoked', 'expired']
     or (plait_state == 'unknown' and plait_keys.stat.exists)
     or (plait_state not in ['unknown', 'invited'] and not plait_keys.stat.exists)) }}
plait_joins: "{{ not plait_is_authority and (plait_state in ['unknown', 'invited'] or plait_estranged) }}"

plait_routes_now: "{{ plait_site | plait_site_routes }}"
plait_routes_wanted: "{{ plait_routes_now if plait_routes is none else plait_routes | plait_canonical }}"
plait_tags_now: "{{ plait_site.tags | default([]) }}"
plait_tags_wanted: "{{ plait_tags_now if plait_tags is none else plait_tags | map('string') | list }}"
