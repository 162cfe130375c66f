---
# meta/argument_specs.yml describes each.
plait_name: "{{ inventory_hostname }}"
plait_package: ""
plait_endpoint: ""
plait_address: ""
plait_hub: false
plait_preference: 0
plait_routes: null
plait_tags: null
plait_settings: {}
plait_replace: false
plait_wait: 60s
