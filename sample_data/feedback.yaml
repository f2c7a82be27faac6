# What passengers write about, by topic: a model labels each letter, then sums up each topic.
#
#   mrtree run sample_data/feedback.yaml --dry-run

datasets:
  letters:
    type: file
    path: sample_data/docs/feedback

default_model: gpt-4o-mini

system_prompt:
  persona: the head of customer service at a ferry company
  dataset_description: letters from passengers

operations:
  - name: label
    type: map
    prompt: |
      What is this letter mainly about, and does it complain?

      {{ input.text }}
    output:
      schema:
        topic: enum[timetable, fares, staff, comfort, other]
        complaint: bool

  - name: digest
    type: reduce
    reduce_key: topic
    prompt: |
      Sum up what passengers say about {{ reduce_key.topic }}, and list what we should change.
      {% for letter in inputs %}
      - {{ "Complaint" if letter.complaint else "Comment" }}: {{ letter.text }}
      {% endfor %}
    output:
      schema:
        summary: str
        changes: list[str]
      lineage: [filename]

pipeline:
  steps:
    - name: by_topic
      input: letters
      operations: [label, digest]
  output:
    type: file
    path: topics.json
