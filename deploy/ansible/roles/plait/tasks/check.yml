---
- name: Check that the play has one authority
  ansible.builtin.assert:
    that:
      - plait_authority in hostvars
      - plait_authority == hostvars[ansible_play_batch[0]].plait_authority | default(plait_authority)
    fail_msg: plait_authority must be a host in the inventory, and the same for every host in the play.
    quiet: true

- name: Check that a hub has an endpoint
  ansible.builtin.assert:
    that: plait_endpoint | length > 0
    fail_msg: The authority and each further hub need plait_endpoint, such as vpn.example.com:7443.
    quiet: true
  when: plait_is_authority or plait_hub | bool

# The filter fails on a bad network, before anything has changed.
- name: Check the routes and tags
  ansible.builtin.assert:
    that:
      - plait_routes | default([], true) | plait_canonical is sequence
      - plait_tags is not string
    fail_msg: plait_tags must be a list, such as [branch].
    quiet: true
