---
- name: Look for the authority's keys
  ansible.builtin.stat:
    path: "{{ plait_identity }}"
    get_checksum: false
  delegate_to: "{{ plait_authority }}"
  run_once: true # noqa: run-once[task]
  register: plait_authority_keys

- name: List the sites
  ansible.builtin.command: plait sites --json
  delegate_to: "{{ plait_authority }}"
  run_once: true # noqa: run-once[task]
  register: plait_listing
  changed_when: false
  check_mode: false
  when: plait_authority_keys.stat.exists or not ansible_check_mode

- name: Check the authority's name
  ansible.builtin.assert:
    that: plait_site.authority | default(false)
    fail_msg: The authority has another name than {{ plait_name }}, and cannot be renamed. Set plait_name.
    quiet: true
  when: plait_is_authority and plait_sites | length > 0

- name: Check that the site may join
  ansible.builtin.assert:
    that: not plait_estranged or plait_replace | bool
    fail_msg: >-
      {{ plait_name }} is {{ plait_state }} on the authority, and this host has
      {{ 'keys' if plait_keys.stat.exists else 'no keys' }}. To admit this host, and revoke any old keys of that name,
      run again with --limit {{ inventory_hostname }} -e plait_replace=true.
    quiet: true

- name: Check what only enrolment sets
  ansible.builtin.assert:
    that:
      - plait_site.hub == plait_hub | bool
      - plait_site.preference == plait_preference | int
    fail_msg: >-
      The authority has hub = {{ plait_site.hub | default(false) | lower }} and preference =
      {{ plait_site.preference | default(0) }} for {{ plait_name }}. Make plait_hub and plait_preference agree with its file.
    quiet: true
  when: not plait_is_authority and not plait_joins

- name: Work out the changes
  ansible.builtin.set_fact:
    plait_changes:
      new_routes: "{{ plait_routes_wanted | reject('in', plait_routes_now) | list }}"
      old_routes: "{{ plait_routes_now | reject('in', plait_routes_wanted) | list }}"
      new_tags: "{{ plait_tags_wanted | reject('in', plait_tags_now) | list }}"
      old_tags: "{{ plait_tags_now | reject('in', plait_tags_wanted) | list }}"

# Check mode skips commands, and would otherwise report these as no change.
- name: Show what would change
  ansible.builtin.debug:
    msg: "{{ plait_changes | combine({'joins': plait_joins}) }}"
  changed_when: true
  when: ansible_check_mode and (plait_joins or plait_changes.values() | flatten | length > 0)
