---
# An old route goes after the new ones are in, so that a refused route leaves the site as it was. Only one that is in a
# new route's way, as when a network moves between sites, goes first.
- name: Change the directory
  delegate_to: "{{ plait_authority }}"
  # A site that is new to the authority gets its routes and tags with its invitation.
  when: plait_state != 'unknown'
  vars:
    plait_all_new_routes: >-
      {{ ansible_play_batch | map('extract', hostvars, ['plait_changes', 'new_routes']) | flatten }}
  block:
    - name: Find the routes that are in the way
      ansible.builtin.set_fact:
        plait_in_the_way: "{{ plait_changes.old_routes | plait_overlapping(plait_all_new_routes) }}"

    - name: Remove routes that are in the way
      ansible.builtin.command:
        argv: "{{ ['plait', 'route', 'remove', '--', plait_name] + plait_in_the_way }}"
      changed_when: true
      when: plait_in_the_way | length > 0

    - name: Add routes
      ansible.builtin.command:
        argv: "{{ ['plait', 'route', 'add', '--', plait_name] + plait_changes.new_routes }}"
      changed_when: true
      when: plait_changes.new_routes | length > 0

    - name: Remove routes
      ansible.builtin.command:
        argv: "{{ ['plait', 'route', 'remove', '--', plait_name] + plait_changes.old_routes | difference(plait_in_the_way) }}"
      changed_when: true
      when: plait_changes.old_routes | difference(plait_in_the_way) | length > 0

    - name: Add tags
      ansible.builtin.command:
        argv: "{{ ['plait', 'tag', 'add', '--', plait_name] + plait_changes.new_tags }}"
      changed_when: true
      when: plait_changes.new_tags | length > 0

    - name: Remove tags
      ansible.builtin.command:
        argv: "{{ ['plait', 'tag', 'remove', '--', plait_name] + plait_changes.old_tags }}"
      changed_when: true
      when: plait_changes.old_tags | length > 0
