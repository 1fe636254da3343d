openapi: 3.1.0
info: {title: Call matrix, version: "1"}
paths:
  /text:
    get:
      operationId: get_text
      parameters:
        - {name: size, in: query, required: true, schema: {type: integer}}
        - {name: unit, in: query, schema: {type: string}}
      responses: {"200": {description: The text.}}
  /rows:
    get:
      operationId: get_rows
      parameters:
        - {name: count, in: query, required: true, schema: {type: integer}}
      responses: {"200": {description: The rows.}}
  /write:
    post:
      operationId: write_notes
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                notes: {type: array, items: {type: object, additionalProperties: {type: string}}}
      responses: {"200": {description: Done.}}
