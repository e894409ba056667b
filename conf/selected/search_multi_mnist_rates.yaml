set: growth.share=0.08
continual_set: growth.share=0.03
rigl: growth.share=0.12
deep_r: callbacks.deep_r.l1=0.001
