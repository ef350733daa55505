name: sksegment
display_name: sksegment
categories: [Annotation, Segmentation, Measurement]
contributions:
  commands:
    - id: sksegment.annotate
      title: Annotate images and train a model
      python_name: sksegment._annotation.widget:AnnotationWidget
  widgets:
    - command: sksegment.annotate
      display_name: Annotate
